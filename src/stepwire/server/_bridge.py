"""`BridgeServer`: checks what the trainer asks for, and closes the run on any fatal fault."""

import atexit
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from gymnasium import Space

from stepwire._errors import BridgeError, RemoteError, check_number, printable
from stepwire._lockstep import Seat
from stepwire._log.writer import EpisodeLog
from stepwire._wire import messages as m
from stepwire._wire import values
from stepwire._wire.arrays import Array
from stepwire._wire.columns import check_actions
from stepwire._wire.layout import Layout
from stepwire.server import _orders
from stepwire.server._batch import Batch
from stepwire.server._episodes import Episodes
from stepwire.server._features import refusal
from stepwire.server._hub import Hub
from stepwire.server._member import Member
from stepwire.server._options import Options
from stepwire.server._orders import Order
from stepwire.server._run import Run
from stepwire.server._status import Meter

log = logging.getLogger("stepwire")

T = TypeVar("T")
Autoreset = Literal["same_step", "next_step", "disabled"]


class BridgeServer:
    """Steps remote env clients in lockstep. docs/reference.md lists the options.

    It listens, and starts its launcher's clients, as soon as it is made. Whatever needs the
    clients waits for them.
    """

    _observations: Layout
    _actions: Layout

    def __init__(self, num_envs: int | None = None, **options: Any) -> None:
        self._options = Options.parse({"num_envs": num_envs, **options})
        self.num_envs = self._options.num_envs
        path = self._options.episode_log
        self._episodes = Episodes(self.num_envs)
        self._hub = Hub(self._options, Meter(self._episodes))
        self._roster, self._lock = self._hub.roster, self._hub.lock
        self._run: Run | None = None
        self._verifying = self._options.verify
        self._needs_reset = True
        self._warned_of_seeds = False
        self._closed = False
        self._pid = os.getpid()
        atexit.register(self.close)
        self._episodes.log = self._guard(EpisodeLog, path) if path else None
        self._guard(self._hub.open)

    def __enter__(self) -> "BridgeServer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def addresses(self) -> list[str]:
        """Where it listens, with the ports that were bound."""
        return [str(address) for address in self._hub.addresses]

    @property
    def observation_space(self) -> Space[Any]:
        """Of one env."""
        self.wait()
        return self._observations.space

    @property
    def action_space(self) -> Space[Any]:
        """Of one env."""
        self.wait()
        return self._actions.space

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
            if not self._hub.core.started:
                self._guard(self._hub.wait_for_clients)
                agreement = self._hub.admission.agreement
                assert agreement.observations and agreement.actions
                self._observations, self._actions = agreement.observations, agreement.actions
                self._guard(self._require_for_options)

    def _require_for_options(self) -> None:
        if self._options.verify:
            self._require("digest", self._hub.core.seats)
            self._require("any_dtype", self._hub.core.seats)
        if self._options.on_client_lost == "replay":
            for feature in ("replay", "digest", "mask", "reset_mask"):
                self._require(feature, self._hub.core.seats)

    def _seats(self) -> list[Seat[Member]]:
        with self._lock:
            self.wait()
            return self._hub.core.seats

    def supports(self, feature: str) -> bool:
        """Whether every client lists a feature of docs/protocol.md."""
        return all(feature in seat.client.features for seat in self._seats())

    def require(self, feature: str, why: str = "") -> None:
        """Raise Unsupported unless every client lists the feature."""
        self._require(feature, self._seats(), why)

    def _require(self, feature: str, seats: Sequence[Seat[Member]], why: str = "") -> None:
        for seat in seats:
            if feature not in seat.client.features:
                raise refusal(seat.client, feature, why)
        if len(seats) == len(self._hub.core.seats):
            self._roster.required.add(feature)  # of whoever takes a client's place too

    def status(self) -> dict[str, Any]:
        """What `stepwire status --json` shows. From another thread, it waits for the step."""
        with self._lock:
            return self._hub.status()

    def reset(self, seeds: Any = None, options: Any = None, mask: Any = None) -> Batch:
        """Reset all slots, or those in `mask`. `seeds` and `options` are one, or one per slot."""
        count = self.num_envs
        order = Order((count,), [])
        if mask is not None:
            order.ops = _orders.check_mask("the reset mask", mask, count) * np.uint8(m.RESET)
        seeds = _orders.pack_seeds(seeds, count)
        options = _orders.pack_options(options, count, self._options.max_depth)
        with self._lock:
            for seat in self._ready(order.ops is not None and not order.ops.all()):
                ops = _orders.ops_of(order, seat, m.RESET)
                request = m.Reset(_orders.part(seeds, seat), _orders.part(options, seat), ops=ops)
                if ops:
                    self._require("reset_mask", [seat])
                if "seed" not in seat.client.features:
                    self._drop_seeds(seat, request)
                order.requests.append(request)
            self._send(order)
            batch = self.recv()
            self._needs_reset = False
            return batch

    def _drop_seeds(self, seat: Seat[Member], request: m.Reset) -> None:
        if any(request.options or ()):
            self._require("seed", [seat], "The reset has options")
        if request.seeds and not self._warned_of_seeds:
            self._warned_of_seeds = True
            log.warning("Client %s seeds its own envs, so the seed is ignored.", seat.client)
        request.seeds = request.options = None

    def step(self, actions: Any, mask: Any = None, autoreset: Autoreset = "same_step") -> Batch:
        """`send`, then `recv`."""
        with self._lock:
            self.send(actions, mask, autoreset)
            return self.recv()

    def send(self, actions: Any, mask: Any = None, autoreset: Autoreset = "same_step") -> None:
        """Start a step of all slots, or of those in `mask`."""
        with self._lock:
            seats, count, depth = self._ready(True), self.num_envs, self._options.max_depth
            if autoreset not in self._roster.required:
                self._require_mode(autoreset)
            columns = check_actions(self._actions, actions, (count,))
            order = Order((count,), [], None, columns, autoreset == "same_step")
            if mask is not None or self._episodes.over:
                self._choose_ops(order, mask, autoreset)
            for seat in seats:
                packed = _orders.actions_of(order, seat, self._actions, depth)
                ops = None if order.ops is None else _orders.ops_of(order, seat, m.STEP)
                if ops and m.SKIP in ops:
                    self._require("mask", [seat])
                order.requests.append(m.Step(packed, order.autoreset, ops=ops))
            self._send(order)

    def _require_mode(self, autoreset: str) -> None:
        if autoreset not in ("same_step", "next_step", "disabled"):
            raise ValueError("autoreset must be 'same_step', 'next_step' or 'disabled'")
        if autoreset == "next_step" and self._options.on_client_lost == "truncate":
            self.require("mask", "Truncating under NEXT_STEP needs masks")
        self.require(autoreset)

    def _choose_ops(self, order: Order, mask: Any, autoreset: str) -> None:
        chosen = np.ones(self.num_envs, bool)
        if mask is not None:
            chosen = _orders.check_mask("mask", mask, self.num_envs)
        order.ops = chosen * np.uint8(m.STEP)
        over = {slot for slot in self._episodes.over if chosen[slot]}
        if autoreset == "next_step":
            order.ops[list(over)] = m.RESET
        elif over:
            self._require("no_autoreset", [s for s in self._seats() if over & set(s.slots)])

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
        check_number("max_episode_steps", max_episode_steps, 1, whole=True, optional=True)
        seeds = _orders.pack_seeds(seeds, self.num_envs)
        with self._lock:
            seats = self._ready(True)
            shape = np.shape(self._actions.split(actions)[0])[:2]
            shape = self.num_envs, max(1, shape[1] if len(shape) == 2 else 1)
            columns = check_actions(self._actions, actions, shape)
            order = Order(shape, [], None, columns, autoreset)
            order.limit, order.ignore_terminations = max_episode_steps, ignore_terminations
            rules = _orders.reset_rules(order, self._episodes.elapsed)
            for seat in seats:
                order.requests.append(self._chunk(order, seat, rules, _orders.part(seeds, seat)))
            self._send(order)
            return self.recv()

    def _chunk(self, order: Order, seat: Seat[Member], rules: bytes, seeds: Any) -> m.Advance:
        features, length = seat.client.features, order.shape[1]
        packed = _orders.actions_of(order, seat, self._actions, self._options.max_depth)
        if "chunk" not in features:
            if seeds or order.ignore_terminations or not order.autoreset:
                self._require("chunk", [seat])
            if length == 1:
                self._require("same_step", [seat])
                return m.Step(packed, True)
            if "summed_chunk" not in features:
                self._require("chunk", [seat])
            if length != self._options.action_horizon:
                raise ValueError(f"for PlugRL clients, set action_horizon to {length}")
        return m.Chunk(packed, length, rules[seat.rows], seeds)

    def _ready(self, needs_episodes: bool) -> list[Seat[Member]]:
        """The seats, if a new request may be made. The lock must be held until it is sent."""
        run, roster = self._run, self._roster
        if roster.ending or roster.fault:
            self._guard(self._hub.check)
        if run and run.order:
            raise BridgeError("A step has been sent and not yet received. Receive it first.")
        if needs_episodes and self._needs_reset:
            raise BridgeError("Reset all slots first, as at the start and after an env's error.")
        return run.seats if run else self._seats()

    def _started(self) -> Run:
        if self._run is None:
            self._run = Run(self._hub, self._episodes, self._observations, self._actions)
        return self._run

    def _send(self, order: Order) -> None:
        self._guard((self._run or self._started()).send, order)

    def recv(self) -> Batch:
        """Finish the step that `send` started."""
        with self._lock:
            if self._run is None or self._run.order is None:
                self._hub.check()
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
        _orders.check_call(op, name)
        every, depth = range(self.num_envs), self._options.max_depth
        chosen = every if slots is None else [every[slot] for slot in slots]
        if op in m.SETS and len(args) != len(chosen):
            raise ValueError(f"{len(args)} values cannot be set in {len(chosen)} slots")
        packed = [values.pack(value, depth) for value in args]
        named = {key: values.pack(value, depth) for key, value in (kwargs or {}).items()}
        with self._lock:
            places = _orders.places(chosen, self._ready(False))
            self._require("call", list(places))
            requests = [
                m.Call(
                    op,
                    name,
                    [chosen[at] - seat.start for at in mine],
                    [packed[at] for at in mine] if op in m.SETS else packed,
                    named,
                )
                for seat, mine in places.items()
            ]
            replies = self._guard(self._started().call, list(places), requests) if places else []
        results: list[Any] = [None] * len(chosen)
        for mine, reply in zip(places.values(), replies, strict=True):
            for index, (at, value) in enumerate(zip(mine, reply.values, strict=True)):
                results[at] = self._method(name, chosen[at]) if index in reply.methods else value
        return results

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
                self._hub.check()  # a signal handler closed the sockets under us
            said = str(error).partition("\n")[0] or type(error).__name__
            self._close(f"the trainer has stopped ({printable(said).rstrip('.')})")
            raise

    def close(self) -> None:
        """Tell the clients to stop, end those that were launched, and free the addresses."""
        self._close("the run is over")

    def _close(self, reason: str) -> None:
        if os.getpid() != self._pid:  # a fork's copy, whose sockets are the parent's
            return
        self._roster.ending = self._roster.ending or reason  # ends a wait in another thread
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
                self._hub.close(self._roster.ending)


def open_server(
    server: BridgeServer | int | None, options: dict[str, Any], mode: str
) -> BridgeServer:
    """An adapter's server, given or made, once its clients are there and can serve `mode`."""
    if isinstance(server, BridgeServer):
        if options:
            raise TypeError(f"Give a BridgeServer or its options, not both: {', '.join(options)}.")
        server._require_mode(mode)
        return server
    if isinstance(server, (str, list, tuple)) or callable(server):
        raise TypeError("To have the bridge start envs, pass launcher=stepwire.launch.Local(...).")
    made = BridgeServer(**options) if server is None else BridgeServer(server, **options)
    made._guard(made._require_mode, mode)
    return made
