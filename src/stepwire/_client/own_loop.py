"""`Client`: for a simulator that owns its main loop, and so cannot be called."""

import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium.spaces import Space

from stepwire._client.join_policy import JoinPolicy, ServerGone, gave_up_slots, pause_after
from stepwire._client.launched import with_defaults
from stepwire._client.polled_session import PolledSession
from stepwire._client.serving.asked_envs import AskedEnvs, Request, Rounds, snapshot
from stepwire._client.trainer_connection import TrainerConnection
from stepwire._errors import BridgeError
from stepwire._links.base import KEEPALIVE, RECONNECT_TIMEOUT
from stepwire._numbers import check_number
from stepwire._wire import messages as m
from stepwire._wording import printable

_FORMS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


class Client:
    """Serves envs to a trainer from the simulator's own loop: `poll`, do what is asked, `reply`.

    It owns the connection and the request that is open. Any one thread at a time may use it, and
    the user's code runs only inside its methods. docs/reference.md lists the options.

    With `stay`, it can take a checkpoint in a later run, unless a trainer has set an attribute of
    its `targets` or called a method of theirs.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        num_envs: int | None = None,
        connect: str | None = None,
        *,
        targets: Sequence[Any] | None = None,
        save_state: Callable[[int], Any] | None = None,
        restore_state: Callable[[int, Any], object] | None = None,
        first_slot: int | None = None,
        token: str | None = None,
        insecure: bool = False,
        stay: bool = False,
        connect_timeout: float | None = None,
        reconnect_timeout: float = RECONNECT_TIMEOUT,
        keepalive: float = KEEPALIVE,
        tls_ca: str | None = None,
        curve_key: str | None = None,
    ) -> None:
        connect, num_envs, first_slot = with_defaults(connect, num_envs, first_slot)
        for name, space in (
            ("observation_space", observation_space),
            ("action_space", action_space),
        ):
            if not isinstance(space, Space):
                raise TypeError(f"{name} must be a Gymnasium space, not a {type(space).__name__}")
        if (save_state or restore_state) and not (callable(save_state) and callable(restore_state)):
            raise TypeError("save_state and restore_state must both be functions, or both left out")
        targets = _one_for_each_env(targets, num_envs)
        self.num_envs = len(targets)
        self._policy = JoinPolicy(first_slot, stay, connect_timeout, reconnect_timeout)
        self._envs = AskedEnvs(observation_space, action_space, targets, save_state, restore_state)
        self._connection = TrainerConnection(
            connect, token, keepalive, tls_ca, curve_key, insecure=insecure
        )
        self._serving: tuple[m.Advance, Rounds] | None = None  # the trainer's request
        self._next: Request | None = None  # its next round, if that is worked out already
        self._open: dict[int, str] = {}  # "reset" or "step", for each env that owes a result
        try:
            self._join(0)
        except BaseException:
            self._connection.close()
            raise

    def _join(self, pause: float) -> None:
        self._session = PolledSession(self._envs, self._connection, self._policy, pause)
        # A client that is dropped, or whose program ends, gives up its slots.
        self._end = weakref.finalize(self, _leave, self._session, self._connection)

    @property
    def running(self) -> bool:
        """False once the trainer has said stop, `poll` has raised, or the client is closed."""
        return self._end.alive

    def poll(self, timeout: float | None = 0) -> Request | None:
        """What the envs must do next, or None if there is nothing within `timeout` seconds.

        With None for `timeout`, it waits until there is a request or `running` is False.
        """
        check_number("timeout", timeout, 0, optional=True)
        if self._open:
            raise RuntimeError(
                "poll() was called before reply(). Keep the request until all its envs have their "
                "results, reply, and then poll again."
            )
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            request = self._next_request(deadline)
        except BaseException:
            self.close()  # even after Ctrl-C, since a message may be half read or half served
            raise
        if request:
            self._open = dict.fromkeys(request.resets, "reset")
            self._open.update(dict.fromkeys(request.actions, "step"))
        return request

    def _next_request(self, deadline: float) -> Request | None:
        while self.running:
            if not self._serving:
                self._take(max(0.0, deadline - time.monotonic()))
            if self._serving and not self._next:
                self._advance(None)
            if self._next:
                request, self._next = self._next, None
                return request
            if time.monotonic() >= deadline:
                break
        return None

    def _take(self, seconds: float) -> None:
        try:
            message = self._session.take(seconds)
        except ServerGone as error:
            message = error
        if isinstance(message, m.Advance):
            self._serving = message, self._envs.rounds(message)
        elif isinstance(message, m.Call):
            self._session.answer(message)
        elif message is not None:
            self._after_session(message)

    def _advance(self, results: dict[int, Any] | None) -> None:
        assert self._serving
        request, rounds = self._serving
        try:
            self._next = rounds.send(results)
            return
        except StopIteration:
            self._serving = None
        self._session.answer(request)

    def _after_session(self, ending: m.Stop | ServerGone) -> None:
        served = self._session.served
        self._session.close()
        if not self._policy.joins_again(ending, served, self._connection.address):
            self.close()
        elif gave_up_slots(ending, served) and self._envs.changed_by_calls:
            raise BridgeError(
                f"This client has lost its slots ({printable(getattr(ending, 'reason', ''))}). It "
                "cannot take them again, since the trainer would repeat calls that its envs have "
                "already had. Start the program again."
            )
        else:
            self._end.detach()
            self._join(pause_after(served))

    def reply(self, results: Mapping[int, Any]) -> None:
        """Answer the open request with a result for each of its envs, which is copied.

        That is `(observation, info)` for a reset, `(observation, reward, terminated, truncated,
        info)` for a step, or the exception that the env raised. After a mistake in that form, the
        request is still open.
        """
        if not self._open:
            raise RuntimeError(
                "No request is open. Call reply() once for each that poll() returns."
            )
        if not isinstance(results, Mapping):
            raise TypeError(f"reply() takes a dict by env, not a {type(results).__name__}")
        if results.keys() != self._open.keys():
            raise ValueError(
                f"The request is for the envs {sorted(self._open)}, but the reply is for "
                f"{list(results)}."
            )
        copies = {env: _checked(env, kind, results[env]) for env, kind in self._open.items()}
        self._open = {}
        try:
            self._advance(copies)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Leave the run, if it is still going. To the trainer, this client is then lost."""
        self._open = {}
        self._end()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._session.close(kind.__name__)
        self.close()


def _leave(session: PolledSession, connection: TrainerConnection) -> None:
    try:
        session.close("its Client was closed")
    finally:
        connection.close()


def _one_for_each_env(targets: Sequence[Any] | None, num_envs: int | None) -> Sequence[Any]:
    check_number("num_envs", num_envs, 1, whole=True, optional=True)
    if targets is None:
        return [None] * (num_envs or 1)
    if not isinstance(targets, Sequence) or not targets:
        raise TypeError("targets must be a list with an object for each env")
    if num_envs not in (None, len(targets)):
        raise ValueError(f"targets has {len(targets)} objects, but num_envs is {num_envs}")
    return targets


def _checked(env: int, kind: str, result: Any) -> Any:
    """A copy of one env's result. Its observation is held against the space later."""
    if isinstance(result, Exception):
        return result
    form = _FORMS[kind]
    try:
        if not isinstance(result, (tuple, list)) or len(result) != len(form):
            raise TypeError(f"it is {printable(repr(result), 100)}")
        observation, *numbers, info = result
        if numbers:
            numbers = [float(numbers[0]), bool(numbers[1]), bool(numbers[2])]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Env {env} was asked to {kind}, so its result must be ({', '.join(form)}): {error}."
        ) from None
    return snapshot(observation), *numbers, snapshot(info)
