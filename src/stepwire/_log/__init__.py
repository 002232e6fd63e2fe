"""The episode log as a file: one writer and one reader."""
