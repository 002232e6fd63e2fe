"""From the trainer's arguments to requests, and from the replies to a batch."""
