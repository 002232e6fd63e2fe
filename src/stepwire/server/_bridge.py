"""`BridgeServer`: the life of a run, from listening to closing on any fatal fault."""

import atexit
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeVar

import numpy as np
from gymnasium import Space

from stepwire._errors import BridgeError, RemoteError, printable
from stepwire._log.writer import EpisodeLog
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire.server._batch import Batch
from stepwire.server._client_info import ClientInfo
from stepwire.server._event_loop import EventLoop
from stepwire.server._options import Options
from stepwire.server._state import Seat
from stepwire.server._status import StatusTracker
from stepwire.server._stepping import features
from stepwire.server._stepping.episodes import Episodes
from stepwire.server._stepping.requests import PendingStep, RequestBuilder
from stepwire.server._stepping.stepper import Stepper

T = TypeVar("T")
Autoreset = Literal["same_step", "next_step", "disabled"]


class BridgeServer:
    """Steps remote env clients in lockstep. docs/reference.md lists the options.

    It listens, and starts its launcher's clients, as soon as it is made. Whatever needs the
    clients waits for them.
    """

    _requests: RequestBuilder

    def __init__(self, num_envs: int | None = None, **options: Any) -> None:
        self._options = Options.parse({"num_envs": num_envs, **options})
        self.num_envs = self._options.num_envs
        path = self._options.episode_log
        self._episodes = Episodes(self.num_envs)
        self._loop = EventLoop(self._options, StatusTracker(self._episodes))
        self._clients, self._lock = self._loop.clients, self._loop.lock
        self._spaces: tuple[Layout, Layout] | None = None
        self._run: Stepper | None = None
        self._verifying = self._options.verify
        self._needs_reset = True
        self._closed = False
        self._pid = os.getpid()
        atexit.register(self.close)
        self._episodes.log = self._guard(EpisodeLog, path) if path else None
        self._guard(self._loop.open)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A bridge holds live links, so it cannot be copied. Make another.")

    def __enter__(self) -> "BridgeServer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def addresses(self) -> list[str]:
        """Where it listens, with the ports that were bound."""
        return [str(address) for address in self._loop.addresses]

    @property
    def observation_space(self) -> Space[Any]:
        """Of one env."""
        return self._layouts()[0].space

    @property
    def action_space(self) -> Space[Any]:
        """Of one env."""
        return self._layouts()[1].space

    @property
    def render_mode(self) -> str | None:
        """The first client's."""
        join = self._seats()[0].client.join
        return join.render_mode if join else None

    @property
    def metadata(self) -> dict[str, Any]:
        """The first client's env's."""
        metadata = self._seats()[0].client.metadata
        return {key: value for key, value in metadata.items() if key != "vector_autoreset_mode"}

    @property
    def episode_returns(self) -> Array:
        """Each slot's return so far. After an episode's end it stands until the reset."""
        return self._episodes.returns.copy()

    @property
    def episode_lengths(self) -> Array:
        return self._episodes.lengths

    @property
    def ended(self) -> list[int]:
        """The slots whose episode has ended, and which have not been reset since."""
        return sorted(self._episodes.over)

    def wait(self) -> None:
        """Block until every slot is filled. Until the first request, clients may come and go."""
        with self._lock:
            if not self._loop.core.started:
                self._guard(self._loop.wait_for_clients)
                run_spaces = self._loop.admission.run_spaces
                assert run_spaces.observations and run_spaces.actions
                if self._spaces is None:
                    self._spaces = run_spaces.observations, run_spaces.actions
                    self._requests = RequestBuilder(
                        self._clients, self._episodes, run_spaces.actions
                    )
                self._guard(features.require_for_options, self._clients)

    def _layouts(self) -> tuple[Layout, Layout]:
        self.wait()
        assert self._spaces
        return self._spaces

    def _seats(self) -> list[Seat[ClientInfo]]:
        with self._lock:
            self.wait()
            return self._loop.core.seats

    def supports(self, feature: str) -> bool:
        """Whether every client lists a feature of docs/protocol.md."""
        return all(feature in seat.client.features for seat in self._seats())

    def require(self, feature: str, why: str = "") -> None:
        """Raise Unsupported unless every client lists the feature."""
        with self._lock:
            self.wait()
            features.require(self._clients, feature, why=why)

    def _require(self, feature: str, seats: Sequence[Seat[ClientInfo]], why: str) -> None:
        features.require(self._clients, feature, seats, why)

    def _require_mode(self, autoreset: str) -> None:
        with self._lock:
            self.wait()
            self._requests.check_mode(autoreset)

    def status(self) -> dict[str, Any]:
        """What `stepwire status --json` shows. From another thread, it waits for the step."""
        with self._lock:
            return self._loop.status()

    def reset(self, seeds: Any = None, options: Any = None, mask: Any = None) -> Batch:
        """Reset all slots, or those in `mask`. `seeds` and `options` are one, or one per slot."""
        with self._lock:
            self._ready(mask is not None and not np.all(mask))
            self._send(self._requests.reset(seeds, options, mask))
            batch = self.recv()
            self._needs_reset = False
            return batch

    def step(self, actions: Any, mask: Any = None, autoreset: Autoreset = "same_step") -> Batch:
        """`send`, then `recv`."""
        with self._lock:
            self.send(actions, mask, autoreset)
            return self.recv()

    def send(self, actions: Any, mask: Any = None, autoreset: Autoreset = "same_step") -> None:
        """Start a step of all slots, or of those in `mask`."""
        with self._lock:
            self._ready(True)
            self._send(self._requests.step(actions, mask, autoreset))

    def step_chunk(
        self,
        actions: Any,
        *,
        autoreset: bool = True,
        max_episode_steps: int | None = None,
        ignore_terminations: bool = False,
        seeds: Any = None,
    ) -> Batch:
        """Run `actions[slot, sub-step]` in one round trip.

        An env whose episode ends runs on to the end of the chunk, and is reset there with its
        entry of `seeds`. The infos are those of the last sub-step.
        """
        with self._lock:
            self._ready(True)
            ending = autoreset, max_episode_steps, ignore_terminations
            self._send(self._requests.chunk(actions, *ending, seeds))
            return self.recv()

    def _ready(self, needs_episodes: bool) -> None:
        """Raise unless a new request may be made. The lock must be held until it is sent."""
        if os.getpid() != self._pid:
            raise BridgeError("This bridge belongs to another process. Make it after the fork.")
        run, clients = self._run, self._clients
        if clients.ending or clients.fault:
            self._guard(self._loop.check)
        if run and run.order:
            raise BridgeError("A step has been sent and not yet received. Receive it first.")
        if needs_episodes and self._needs_reset:
            raise BridgeError("Reset all slots first, as at the start and after an env's error.")
        if run is None:
            self.wait()

    def _started(self) -> Stepper:
        if self._run is None:
            self._run = Stepper(self._loop, self._episodes, *self._layouts())
        return self._run

    def _send(self, order: PendingStep) -> None:
        self._guard(self._started().send, order)

    def recv(self) -> Batch:
        """Finish the step that `send` started."""
        with self._lock:
            if self._run is None or self._run.order is None:
                self._loop.check()
                raise BridgeError("There is no step to receive. Send one first.")
            try:
                return self._guard(self._run.receive)
            except RemoteError:
                self._needs_reset = True
                raise

    def call(
        self,
        op: m.CallOp,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        slots: Sequence[int] | None = None,
    ) -> list[Any]:
        """Do `op` to the attribute `name` in each slot. A set takes one argument for each slot.

        "get" gives a stand-in for a method, which calls it remotely.
        """
        every = range(self.num_envs)
        try:
            chosen = every if slots is None else [every[slot] for slot in slots]
        except IndexError:
            raise IndexError(f"the slots are 0 to {every[-1]}, and {slots} names another") from None
        with self._lock:
            self._ready(False)
            calls = self._requests.calls(op, name, args, kwargs or {}, chosen)
            replies = self._guard(self._started().call, calls) if calls else []
            if name == "reset" and op in ("call", "get_or_call"):  # it cuts the episodes short
                self._episodes.restart([s for s in chosen if s not in self._episodes.over])
        results: dict[int, list[Any]] = {}  # by slot, which may be named more than once
        for (seat, call), reply in zip(calls.items(), replies, strict=True):
            for index, value in enumerate(reply.values):
                slot = seat.start + call.envs[index]
                result = self._method(name, slot) if index in reply.methods else value
                results.setdefault(slot, []).append(result)
        return [results[slot].pop(0) for slot in chosen]

    def _method(self, name: str, slot: int) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.call("call", name, args, kwargs, [slot])[0]

    def _finish_episodes(self, slots: Sequence[int]) -> None:
        """These episodes have reached an adapter's own limit, so they count as finished."""
        with self._lock:
            self._episodes.finish(slots)
            self._guard(self._episodes.write)

    def _check_handed(self, *handed: Any, folded: bool = False) -> None:
        """Under `verify`, adapters show here what they are about to hand to the trainer."""
        if self._run and self._run.verifier:
            self._guard(self._run.verifier.check, *handed, folded)

    def _guard(self, action: Callable[..., T], *arguments: Any) -> T:
        """After any error but an env's own, the state of the run is unknown, so it ends."""
        try:
            return action(*arguments)
        except RemoteError:
            raise
        except BaseException as error:
            if self._closed and not isinstance(error, (BridgeError, KeyboardInterrupt, SystemExit)):
                self._loop.check()  # a signal handler closed the sockets under us
            said = str(error).partition("\n")[0] or type(error).__name__
            self._close(f"the trainer has stopped ({printable(said).rstrip('.')})")
            raise

    def close(self) -> None:
        """Tell the clients to stop, end those that were launched, and free the addresses."""
        self._close("the run is over")

    def _close(self, reason: str) -> None:
        if os.getpid() != self._pid:  # a fork's copy, whose sockets are the parent's
            return
        self._clients.ending = self._clients.ending or reason  # ends a wait in another thread
        with self._lock:
            if self._closed:
                return
            self._closed = True
            atexit.unregister(self.close)
            try:
                if self._run:
                    self._run.abandon()
            finally:
                self._episodes.close()
                self._loop.close(self._clients.ending)
