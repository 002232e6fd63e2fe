"""Runs a request on the envs and makes its reply. Nothing here knows of a connection."""
