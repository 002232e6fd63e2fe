"""`Local`'s clients: how they start, what they inherit, and how they are debugged."""
