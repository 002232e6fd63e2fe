"""Links move whole messages between two processes, and know nothing of RL."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from stepwire._links.address import Address
from stepwire._links.base import Link, LinkSettings, Listener, Receiver
from stepwire._links.poller import Poller

_MODULES = {"ws": "websocket", "wss": "websocket", "tcp": "zeromq", "shm": "shm"}


def listen(
    address: Address, poller: Poller, settings: LinkSettings, accept: Callable[[Link], Receiver]
) -> Listener:
    """Raises OSError if the address cannot be bound."""
    listener: Listener = _module(address).listen(address, poller, settings, accept)
    return listener


def dial(address: Address, poller: Poller, settings: LinkSettings, receiver: Receiver) -> Link:
    """Raises OSError, or later calls `receiver.on_closed`, if nobody listens."""
    link: Link = _module(address).dial(address, poller, settings, receiver)
    return link


def _module(address: Address) -> Any:
    # A process imports only the link that it uses, which keeps clients small and quick to start.
    return import_module(f"{__name__}.{_MODULES[address.scheme]}")
