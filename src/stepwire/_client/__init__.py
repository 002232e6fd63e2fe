"""The env client: makes envs, joins a server and does what it asks."""
