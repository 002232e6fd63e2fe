"""A host: the program of `stepwire serve`, and the clients that it starts."""
