"""`run_client`: the envs' whole life, across one run or several."""

import logging
import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from stepwire._client.batched import BatchedEnvs
from stepwire._client.connection import Connection
from stepwire._client.envs import EnvList, Envs
from stepwire._client.making import EnvSource, make_envs
from stepwire._client.session import ServerGone, Session
from stepwire._errors import BridgeError, check_number, printable
from stepwire._links import address
from stepwire._links.base import KEEPALIVE, KEEPALIVE_RANGE, RECONNECT_TIMEOUT

log = logging.getLogger("stepwire")

_MAX_RESYNCS = 3
# How Local hands its child the proof of that, which no public argument may take.
launcher_secret: ContextVar[str | None] = ContextVar("launcher_secret", default=None)


def run_client(
    env: EnvSource,
    num_envs: int | None = None,
    connect: str = address.DEFAULT,
    *,
    first_slot: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    token: str | None = None,
    stay: bool = False,
    connect_timeout: float | None = None,
    reconnect_timeout: float = RECONNECT_TIMEOUT,
    keepalive: float = KEEPALIVE,
    tls_ca: str | None = None,
    curve_key: str | None = None,
) -> None:
    """Serve envs to the trainer at `connect`, and return when it says stop.

    `env` is a Gymnasium id, "module:factory", a callable, or a list with a callable for each env.
    A factory may return a VectorEnv. docs/reference.md lists the options.
    """
    check_number("num_envs", num_envs, 1, whole=True, optional=True)
    check_number("first_slot", first_slot, 0, whole=True, optional=True)
    check_number("connect_timeout", connect_timeout, 0, optional=True)
    check_number("reconnect_timeout", reconnect_timeout, 0)
    check_number("keepalive", keepalive, *KEEPALIVE_RANGE)
    connection = Connection(connect, token, keepalive, tls_ca, curve_key, launcher_secret.get())
    launcher_secret.set(None)  # a client that an env itself runs is no child of that launcher
    try:
        made = make_envs(env, num_envs, env_kwargs or {})
        envs: Envs = EnvList(made) if isinstance(made, list) else BatchedEnvs(made)
        try:
            _serve(envs, connection, first_slot, stay, connect_timeout, reconnect_timeout)
        finally:
            envs.close()
    finally:
        connection.close()


def _serve(
    envs: Envs,
    connection: Connection,
    first_slot: int | None,
    stay: bool,
    connect_timeout: float | None,
    reconnect_timeout: float,
) -> None:
    resyncs, said = 0, None
    while True:
        session = Session(envs, connection, first_slot, connect_timeout, reconnect_timeout)
        try:
            stop = session.run()
        except ServerGone as error:
            if not stay or not session.served:
                raise
            log.warning("%s", error)
            continue
        reason = printable(stop.reason, 4000)
        resyncs = resyncs + 1 if stop.code == "resync" and session.served <= 1 else 0
        if resyncs > _MAX_RESYNCS or (stop.code == "refused" and not (stay and session.served)):
            raise BridgeError(f"The server at {connection.address} refused this client: {reason}.")
        if reason != said or session.served:
            said = reason
            level = logging.INFO if stop.code == "done" else logging.WARNING
            log.log(level, "Told to %s: %s.", "rejoin" if stop.code == "resync" else "stop", reason)
        if stop.code != "resync" and not stay:
            return
        if not stay:
            connect_timeout = reconnect_timeout
        time.sleep(0.1 if session.served else 0.5)
