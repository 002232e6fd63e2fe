"""From a new connection to a client that holds slots."""
