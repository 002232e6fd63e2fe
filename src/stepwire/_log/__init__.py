"""The episode log and order files: writing them, reading them, and taking them to a checkpoint."""
