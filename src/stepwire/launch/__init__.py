"""Launchers start a server's clients, restart lost ones, and stop them."""

from stepwire.launch._local import Local
from stepwire.launch._opensandbox import OpenSandbox
from stepwire.launch._ray import Ray

__all__ = ["Local", "OpenSandbox", "Ray"]
