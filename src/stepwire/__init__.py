"""stepwire."""
