"""What both sides know of the table, in which the clients on shm:// take their steps.

The server lays the table out, and tells each client where its rows are. docs/protocol.md is the
specification.
"""

# A client's turn. The server writes the first two, and the client the others.
NO_TURN, ASKED, ANSWERED, ON_THE_LINK = range(4)
# For which answer a server that sleeps is to be woken.
AWAKE, FOR_ANY, FOR_THE_LAST = range(3)
# In the columns `seeds` and `shift`, whose numbers are otherwise at least 0.
NOTHING = -1
