"""Launchers start a server's clients, restart lost ones, and stop them."""

from stepwire._launcher import Fleet, Launcher, LaunchSpec, Share
from stepwire.launch._command import Command
from stepwire.launch._hosts import Remote
from stepwire.launch._local import Local
from stepwire.launch._opensandbox import OpenSandbox
from stepwire.launch._ray import Ray

__all__ = [
    "Command",
    "Fleet",
    "LaunchSpec",
    "Launcher",
    "Local",
    "OpenSandbox",
    "Ray",
    "Remote",
    "Share",
]
