"""`run_client`: the envs' whole life, across one run or several."""

import contextlib
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from stepwire._client.apis.layers import has_agents
from stepwire._client.join_policy import JoinPolicy, ServerGone, gave_up_slots, pause_after
from stepwire._client.launched import with_defaults
from stepwire._client.making import EnvSource, Origin
from stepwire._client.serving.agent_envs import AgentEnvs
from stepwire._client.serving.batched import BatchedEnvs
from stepwire._client.serving.envs import EnvList, Envs
from stepwire._client.session import Session
from stepwire._client.trainer_connection import TrainerConnection
from stepwire._links.base import KEEPALIVE, RECONNECT_TIMEOUT
from stepwire._numbers import check_number
from stepwire._wire.messages import Stop

# How Local hands its child the proof of that, which no public argument may take.
launcher_secret: ContextVar[str | None] = ContextVar("launcher_secret", default=None)


def run_client(
    env: EnvSource,
    num_envs: int | None = None,
    connect: str | None = None,
    *,
    first_slot: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    token: str | None = None,
    insecure: bool = False,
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
    connect, num_envs, first_slot = with_defaults(connect, num_envs, first_slot)
    check_number("num_envs", num_envs, 1, whole=True, optional=True)
    policy = JoinPolicy(first_slot, stay, connect_timeout, reconnect_timeout)
    secret = launcher_secret.get()
    connection = TrainerConnection(
        connect, token, keepalive, tls_ca, curve_key, secret, insecure=insecure
    )
    launcher_secret.set(None)  # a client that an env itself runs is no child of that launcher

    with contextlib.closing(connection):
        serve(Origin(env, env_kwargs or {}, first_slot), num_envs, connection, lambda _: policy)


def serve(
    origin: Origin,
    num_envs: int | None,
    connection: TrainerConnection,
    policy_for: Callable[[Envs], JoinPolicy],
) -> None:
    """`policy_for` is called once the first envs are made, and may wait until they are wanted."""

    def make() -> Envs:
        made = origin.make(num_envs)
        if not isinstance(made, list):
            return BatchedEnvs(made)
        return (AgentEnvs if has_agents(made[0]) else EnvList)(made, origin)

    with contextlib.ExitStack() as open_envs:

        def new_envs() -> Envs:
            open_envs.close()
            return open_envs.enter_context(contextlib.closing(make()))

        try:
            _serve(new_envs, connection, policy_for)
        finally:
            if connection.in_a_fork:  # closing its copies could end the parent's simulators
                open_envs.pop_all()


def _serve(
    new_envs: Callable[[], Envs],
    connection: TrainerConnection,
    policy_for: Callable[[Envs], JoinPolicy],
) -> None:
    envs = new_envs()
    policy = policy_for(envs)
    while True:
        session = Session(envs, connection, policy)
        try:
            ending: Stop | ServerGone = session.run()
        except ServerGone as error:
            ending = error
        if not policy.joins_again(ending, session.served, connection.address):
            return
        if gave_up_slots(ending, session.served):
            envs = new_envs()  # it may replace itself, and be given every call again
            envs.remade = True
        time.sleep(pause_after(session.served))
