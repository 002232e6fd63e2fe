"""What a host's owner has chosen."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from stepwire._errors import BridgeError
from stepwire._links.address import Address
from stepwire._links.base import LinkSettings
from stepwire._wire import hosts


@dataclass(frozen=True)
class HostSettings:
    """Checked as they are made."""

    env: str
    address: Address
    links: LinkSettings
    token: str | None = field(repr=False)
    max_envs: int
    warm: int = 0
    env_kwargs: Mapping[str, bytes] = field(default_factory=dict)  # packed, as in a lease
    allowed_kwargs: Collection[str] = ()

    def __post_init__(self) -> None:
        address, links = self.address, self.links
        if address.scheme not in ("ws", "wss"):
            raise BridgeError(f"A host listens on ws:// or wss://, and not on {address}.")
        if address.scheme == "wss" and not links.tls_cert:
            raise BridgeError(
                "wss:// needs --tls-cert, and --tls-key unless the key is in that file."
            )
        if address.scheme == "ws" and (links.tls_cert or links.tls_key):
            raise BridgeError(f"A certificate would not protect {address}. Listen on wss://.")
        try:
            is_local = address.is_local
        except OSError as error:
            raise BridgeError(f"Cannot listen on {address}: {error.strerror}.") from None
        if not is_local and not self.token:
            raise BridgeError(
                f"Other machines can reach {address}, and any of them could use this one. Set "
                "STEPWIRE_TOKEN here and for the trainers, or listen on 127.0.0.1 and let them in "
                "through an SSH tunnel."
            )

    @property
    def max_clients(self) -> int:
        """Besides the warm ones."""
        return min(self.max_envs, hosts.MAX_CLIENTS)
