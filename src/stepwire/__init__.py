"""Train on environments in other processes, languages and machines, as if they were in-process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepwire._errors import (
    BridgeError,
    BridgeTimeout,
    ClientLost,
    Diverged,
    RemoteError,
    Unsupported,
)
from stepwire._version import __version__

if TYPE_CHECKING:
    from stepwire._audit.auditing import audit
    from stepwire._client.apis.adapting import adapt
    from stepwire._client.own_loop import Client
    from stepwire._client.run import run_client
    from stepwire._client.serving.asked_envs import Request
    from stepwire._recordings.recording import Recording
    from stepwire.server import BridgeServer

__all__ = [
    "BridgeError",
    "BridgeServer",
    "BridgeTimeout",
    "Client",
    "ClientLost",
    "Diverged",
    "Recording",
    "RemoteError",
    "Request",
    "Unsupported",
    "__version__",
    "adapt",
    "audit",
    "run_client",
]

# Imported on first use, so that a client does not load the server, nor `--help` numpy.
_LAZY = {
    "Client": "stepwire._client.own_loop",
    "Recording": "stepwire._recordings.recording",
    "Request": "stepwire._client.serving.asked_envs",
    "BridgeServer": "stepwire.server",
    "adapt": "stepwire._client.apis.adapting",
    "audit": "stepwire._audit.auditing",
    "run_client": "stepwire._client.run",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'stepwire' has no attribute '{name}'")
    return getattr(import_module(_LAZY[name]), name)
