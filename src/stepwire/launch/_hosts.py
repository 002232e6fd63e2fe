"""Clients on machines that run `stepwire serve`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from stepwire._launcher import Fleet, Launcher, LaunchSpec
from stepwire._links.address import Address
from stepwire._numbers import check_number
from stepwire._wire import hosts as wire
from stepwire._wire import messages as m
from stepwire._wire.values import Codec


class Remote(Launcher):
    """Has hosts start the clients, and dials them, so the trainer accepts no connection.

    The slots are divided among the `hosts` by their room. By default each host starts a client for
    each of its free cores. `env_kwargs` may hold only what the hosts' owners have allowed.
    """

    makes_token = False  # each client has a token of its own

    def __init__(
        self,
        hosts: str | Sequence[str],
        clients: int | None = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
    ) -> None:
        check_number("clients", clients, 1, whole=True, optional=True)
        if token is not None and not isinstance(token, str):
            raise TypeError(f"token must be a str, not a {type(token).__name__}")
        self._hosts = _checked(hosts)
        if tls_ca and (plain := [each for each in self._hosts if not each.startswith("wss")]):
            shown = Address.parse(plain[0])
            raise ValueError(f"tls_ca is for wss://, and would not protect {shown}")
        self._clients, self._env_kwargs = clients, pack_kwargs(env_kwargs or {})
        self._token, self._tls_ca = token, os.fspath(tls_ca) if tls_ca else None

    def start(self, plan: LaunchSpec) -> Fleet:
        # They import TLS, which is slow, and every template of Local imports this module.
        from stepwire.launch._leasing.fleet import HostedFleet
        from stepwire.launch._leasing.lease import Terms

        terms = Terms(self._env_kwargs, self._token, self._tls_ca)
        return HostedFleet(self._hosts, terms, plan, self._clients)


def _checked(hosts: object) -> list[str]:
    listed = [hosts] if isinstance(hosts, str) else hosts
    if not isinstance(listed, Sequence) or not listed:
        raise TypeError(
            f"hosts must be an address such as 'ws://rig:8800', or a list of them, not {hosts!r}"
        )
    addresses = [Address.parse(text) for text in listed]
    for address in addresses:
        if address.scheme not in ("ws", "wss"):
            raise ValueError(f"a host listens on ws:// or wss://, and not on {address}")
        if addresses.count(address) > 1:
            raise ValueError(f"hosts has {address} twice")
    return [text[:3].lower() + text[3:] for text in listed]


def pack_kwargs(env_kwargs: Mapping[str, Any]) -> dict[str, bytes]:
    """Each value by itself, so that a host can check the names without unpacking anything."""
    packed = {}
    for name, value in env_kwargs.items():
        if not isinstance(name, str) or not m.is_unicode(name):
            raise TypeError(f"env_kwargs has {name!r}, which cannot be an argument's name")
        changes: list[str] = []
        try:
            packed[name] = m.to_msgpack(Codec(notify=changes.append).pack(value))
        except TypeError as error:
            changes.append(str(error))
        if changes:
            raise TypeError(
                f"env_kwargs[{name!r}] would not reach a host as it is, since hosts unpickle "
                "nothing. Use plain values, such as numbers, text, lists and arrays."
            )
    if sum(len(name) + len(data) for name, data in packed.items()) > wire.MAX_KWARGS_BYTES:
        raise ValueError(f"env_kwargs may have {wire.MAX_KWARGS_BYTES} bytes at most")
    return packed
