"""What follows when a client is lost. Nothing here does I/O."""
