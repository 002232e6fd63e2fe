"""Carries the trainer's factories, registries and module values to the clients that it starts."""
