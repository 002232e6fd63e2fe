"""Reading recordings: their episodes, where two differ, and their episodes lived again."""
