"""Launchers start a server's clients, restart lost ones, and stop them."""

from stepwire.launch._local import Local

__all__ = ["Local"]
