"""What follows when a client is lost. Nothing here has a socket, a thread or a clock."""
