"""What a client saves of an env before a reset, so that a later episode can be begun anew."""
