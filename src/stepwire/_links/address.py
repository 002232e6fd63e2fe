"""Where a server listens and a client connects.

A client sends the path and query of a ws:// or wss:// address as they were given, for the sake of a
proxy, and the server ignores both. The host `*` is short for 0.0.0.0.
"""

import ipaddress
import re
import socket
import sys
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

DEFAULT = "ws://127.0.0.1:8800"

_FORMS = "ws://HOST:PORT, wss://HOST:PORT, tcp://HOST:PORT or shm://NAME"
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Address:
    """A checked address of any link. `str` gives the form that is safe to show."""

    scheme: str
    host: str  # or the name of a shm:// address
    port: int = 0
    path: str = ""
    # For a proxy. It may hold a key, so it is sent but never shown.
    query: str = field(default="", repr=False)

    @classmethod
    def parse(cls, text: str) -> "Address":
        if isinstance(text, str) and text.startswith("shm://"):
            if not re.fullmatch(r"[\w.-]{1,64}", text[6:], re.ASCII):
                raise ValueError(f"{text!r}: the name must be 1 to 64 letters, digits or . _ -")
            if sys.platform != "linux":
                raise ValueError("shm:// needs Linux; use tcp://127.0.0.1:PORT instead")
            return cls("shm", text[6:])
        try:
            url = urlsplit(text)
            port = {"ws": 80, "wss": 443}.get(url.scheme) if url.port is None else url.port
            host = "0.0.0.0" if url.hostname == "*" else url.hostname
            if url.scheme in ("ws", "wss", "tcp") and host and port is not None:
                host.encode("idna")
                text.encode()
                path = "" if url.path == "/" else url.path
                if url.username is None:
                    return cls(url.scheme, host, port, path, url.query)
        except (ValueError, AttributeError, TypeError):
            pass
        shown = re.sub(r"//.*@", "//...@", re.sub(r"\?.*(.)", r"?...\1", repr(text)))
        raise ValueError(f"{shown} is not an address; use {_FORMS}")

    def __str__(self) -> str:
        if self.scheme == "shm":
            return f"shm://{self.host}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"

    def resolve(self) -> str:
        """The host's IP address. IPv4 comes first, since some clients have nothing else."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])

    @property
    def is_local(self) -> bool:
        return self.scheme == "shm" or ipaddress.ip_address(self.resolve()).is_loopback

    @property
    def is_wildcard(self) -> bool:
        return self.scheme != "shm" and self.host in _WILDCARDS

    def reachable(self, host: str | None = None) -> "Address":
        """With `host`, or else loopback, in place of a wildcard."""
        return replace(self, host=host or _WILDCARDS[self.host]) if self.is_wildcard else self
