"""Tells which library's API an env has, and gives it Gymnasium's."""
