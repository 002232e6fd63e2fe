"""What a run writes to disk: the episode log, order files, and the history of its envs."""
