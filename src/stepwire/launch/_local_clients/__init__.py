"""The processes that `Local` and `Command` start on this machine."""
