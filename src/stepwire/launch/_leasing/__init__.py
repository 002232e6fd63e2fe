"""The trainer's side of `Remote`: its lease on each host, and its links to their clients."""
