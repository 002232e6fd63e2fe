"""`BridgeServer`: the life of a run, from listening to closing on any fatal fault."""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar, get_args

import numpy as np
from gymnasium import Space

from stepwire._errors import BridgeError, RemoteError
from stepwire._options import ServerOptions, parse_options
from stepwire._records.log_writer import EpisodeLog
from stepwire._records.order import OrderFiles
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire._wire.layout import Layout
from stepwire._wording import printable
from stepwire.server import _checkpoint
from stepwire.server._batch import Batch
from stepwire.server._calls import PendingCall
from stepwire.server._event_loop import EventLoop, WaitTimeout
from stepwire.server._first_ready import FirstReady
from stepwire.server._interrupts import interruptible_call, interruptible_step
from stepwire.server._loading import Loading
from stepwire.server._notices import Notices
from stepwire.server._policies import choose_policy
from stepwire.server._recovery.restoring import Restorer
from stepwire.server._state import RUN_STATES, Core, PendingStep, Phase, RunState, Seat
from stepwire.server._status import StatusTracker
from stepwire.server._stepping import requirements
from stepwire.server._stepping.episodes import Episodes
from stepwire.server._stepping.requests import RequestBuilder
from stepwire.server._stepping.stepper import Stepper
from stepwire.server._stepping.verify import Verifier
from stepwire.server._takeover import Holdings, take_over

if TYPE_CHECKING:
    from typing_extensions import Unpack

logger = logging.getLogger("stepwire")

T = TypeVar("T")
Autoreset = Literal["same_step", "next_step", "disabled"]
Envs = Literal["replay", "reset"]

_servers: "weakref.WeakSet[BridgeServer]" = weakref.WeakSet()


class BridgeServer:
    """Steps remote env clients, in lockstep by default. docs/reference.md lists the options.

    It listens, and starts its launcher's clients, as soon as it is made. Whatever needs the
    clients waits for them. One that nobody holds any more is closed.
    """

    _requests: RequestBuilder  # once the spaces are fixed
    _stepper: Stepper  # once the run has started
    _first_ready: FirstReady  # likewise

    def __init__(self, num_envs: int | None = None, **options: "Unpack[ServerOptions]") -> None:
        self._options = chosen = parse_options(num_envs=num_envs, **options)
        self.num_envs = chosen["num_envs"]
        self._episodes = Episodes(self.num_envs)
        self._files = ExitStack()
        self._policy = choose_policy(chosen, self._episodes.over, self._files)
        self._core = Core(self.num_envs, self._policy, chosen["max_restarts"])
        self._notices, status = Notices(), StatusTracker(self._core, self._episodes)
        self._loop = EventLoop(chosen, self._core, status, self._notices)
        self._clients, self._lock = self._loop.clients, self._loop.lock
        self._interrupts = self._loop.interrupts
        self._call: PendingCall | None = None  # which the envs may still be working on
        self._spaces: tuple[Layout, Layout] | None = None
        self._in_a_fork = False
        _servers.add(self)
        self._close_at_exit = partial(_close_if_alive, weakref.ref(self))
        atexit.register(self._close_at_exit)
        self._guard(take_over, chosen)
        self._holdings = Holdings(self._core, self._loop, self._episodes, self._close)
        orders = chosen["record_order"], chosen["follow_order"], chosen["records_steps"]
        self._order = self._guard(OrderFiles, *orders, self._files)
        if chosen["episode_log"]:
            self._episodes.log = self._guard(EpisodeLog, chosen["episode_log"])
        self._guard(self._loop.open)

    def __del__(self) -> None:
        if not hasattr(self, "_close_at_exit") or self._core.state is RunState.CLOSED:
            return
        if threading.current_thread() is threading.main_thread():
            self.close()
        else:  # the collector may have interrupted a thread that is serving links
            threading.Thread(target=self.close, name="stepwire-closing").start()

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
    def host(self) -> str:
        """Of the first address."""
        return self._options["addresses"][0].host

    @property
    def port(self) -> int:
        """Of the first address, as it was asked for, so 0 if a free one was to be picked."""
        return self._options["addresses"][0].port

    @property
    def bound_port(self) -> int:
        """Of the first address, as it was bound."""
        return self._loop.addresses[0].port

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
        return dict(self._seats()[0].client.metadata)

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

    @interruptible_call
    def wait(self) -> None:
        """Block until every slot is filled. Until the first request, clients may come and go."""
        with self._lock:
            if not self._core.started:
                self._guard(self._loop.wait_for_clients)
                if self._spaces is None:
                    self.num_envs = self._core.num_envs
                    self._episodes.resize(self.num_envs)
                    fixed = self._loop.admission.run_spaces
                    assert fixed.observations and fixed.actions
                    self._spaces = fixed.observations, fixed.actions
                    parts = self._options, self._core, self._episodes
                    self._requests = RequestBuilder(*parts, fixed.actions)
                self._guard(requirements.require_for_options, self._core, self._options)

    def _layouts(self) -> tuple[Layout, Layout]:
        self.wait()
        assert self._spaces
        return self._spaces

    def _seats(self) -> list[Seat]:
        with self._lock:
            if not self._core.started:
                self.wait()
            return self._core.seats

    def supports(self, feature: str) -> bool:
        """Whether every client lists a feature of docs/protocol.md."""
        return all(feature in seat.client.features for seat in self._seats())

    def require(self, feature: str, why: str = "") -> None:
        """Raise Unsupported unless every client lists the feature."""
        with self._lock:
            self.wait()
            requirements.require_of_all(self._core, feature, why)

    def status(self) -> dict[str, Any]:
        """What `stepwire status --json` shows. From another thread, it waits for the step."""
        with self._lock:
            return self._loop.status()

    @interruptible_step
    def reset(self, seeds: Any = None, options: Any = None, mask: Any = None) -> Batch:
        """Reset all slots, or those in `mask`. `seeds` and `options` are one, or one per slot."""
        with self._lock:
            if self._core.in_flight and not self._interrupts.abandoned:
                self._check_allowed("send_some")
                pending = self._requests.reset(seeds, options, mask)
                return self._guard(self._first_ready.reset, pending)
            self._send_reset(seeds, options, mask)
            return self._receive()

    def _send_reset(self, seeds: Any, options: Any, mask: Any) -> None:
        self._check_allowed("reset" if mask is None or np.all(mask) else "step")
        self._send(self._requests.reset(seeds, options, mask))

    @interruptible_step
    def step(self, actions: Any, mask: Any = None, autoreset: Autoreset = "same_step") -> Batch:
        """`send`, then `recv`."""
        with self._lock:
            self.send(actions, mask, autoreset)
            return self._receive()

    @interruptible_step
    def send(
        self,
        actions: Any,
        mask: Any = None,
        autoreset: Autoreset = "same_step",
        *,
        slots: Any = None,
    ) -> None:
        """Start a step of all slots, or of those in `mask`.

        With `slots`, there is a row for each of those, and other slots may be in flight.
        """
        with self._lock:
            if slots is None:
                self._check_allowed("step")
                self._send(self._requests.step(actions, mask, autoreset, self._loop.spin))
            else:
                self._check_allowed("send_some")
                pending = self._requests.step_some(actions, slots, mask, autoreset, self._loop.spin)
                self._guard(self._first_ready.send, pending)

    @interruptible_step
    def step_chunk(
        self,
        actions: Any,
        *,
        autoreset: bool = True,
        max_episode_steps: int | None = None,
        ignore_terminations: bool = False,
        seeds: Any = None,
        success_keys: Sequence[str] = (),
        every_step: bool = False,
    ) -> Batch:
        """Run `actions[slot, sub-step]` in one round trip.

        An env whose episode ends runs on to the end of the chunk, and is reset there with its
        entry of `seeds`. The infos are those of the last sub-step. `Batch.sub_steps` tells what
        each one's info has under `success_keys`, and with `every_step` all that the others gave.
        """
        with self._lock:
            self._check_allowed("step")
            ending = autoreset, max_episode_steps, ignore_terminations
            pending = self._requests.chunk(actions, *ending, seeds, self._loop.spin)
            asks = success_keys or every_step
            if asks and not self._requests.ask_for_sub_steps(pending, success_keys, every_step):
                return self._stepper.run_in_parts(pending, partial(self._run_part, pending))
            self._send(pending)
            return self._receive()

    def _run_part(self, whole: PendingStep, at: int, ended: Array) -> Batch:
        self._send(self._requests.part(whole, at, ended))
        return self._receive()

    def _check_allowed(self, event: str) -> None:
        """Raise unless the trainer may do this now. The lock must be held until it is done."""
        core = self._core
        if core.ending or core.fault:
            self._guard(core.check_health)
        if self._call or self._interrupts.abandoned:
            self._catch_up(event)
        if event not in RUN_STATES[core.state]:
            core.check_allowed(event)
            self.wait()

    def _catch_up(self, event: str) -> None:
        """Finish what the trainer has stopped waiting for, so that it is counted and logged."""
        core, interrupts = self._core, self._interrupts
        if interrupts.abandoned:  # a refusal need not wait for the envs
            core.check_allowed(event, RunState.NEEDS_RESET)
        if call := self._call:
            self._guard(call.finish)
            self._call = None
            if call.error:
                logger.warning("In a call that nobody waited for: %s", call.error)
        if interrupts.abandoned:
            try:
                if core.pending:
                    self._receive()
                elif core.in_flight:
                    self._guard(self._first_ready.receive, None)
            except RemoteError as error:
                logger.warning("In a step that nobody waited for: %s", error)
            core.abandon()
            interrupts.abandoned = False

    def _start(self) -> None:
        observations, actions = self._layouts()
        verifier = Verifier(observations, actions) if self._options["verify"] else None
        # A client that has been replaced might wake up and write into a batch, unless it is dead.
        private = self._policy.needs_observations or (
            self._policy.replaces and not self._clients.fleet
        )
        region_of = (lambda _: None) if private else self._clients.region_of
        self._stepper = Stepper(
            self._core.seats, observations, self._episodes, verifier, self._notices, region_of
        )
        parts = self._core, self._loop, self._stepper, self._episodes
        self._first_ready = FirstReady(*parts, self._order)
        self._core.start()

    def _send(self, pending: PendingStep) -> None:
        core = self._core
        try:
            if not core.started:
                self._start()
            self._stepper.prepare(pending)
            if core.any_lost and not self._policy.replaces:
                self._raise_loss(pending.step)
            core.begin_step(pending)
            if self._clients.max_concurrency:
                self._clients.ask_in_turns(pending.requests, pending.step)
            else:
                self._clients.ask(pending.requests, pending.step)
        except BaseException as error:
            self._end_after(error)
            raise

    def _raise_loss(self, step: int) -> None:
        """No env takes a step once the run is known to be over. Asking a lost seat gives it up."""
        seat = next(seat for seat in self._core.seats if seat.phase is Phase.VACANT)
        self._clients.ask({seat: m.Reset()}, step)
        self._loop.wait_for_answers()

    @interruptible_step
    def recv(self, min_slots: int | None = None) -> Batch:
        """Finish all that `send` started, or only the first clients to make up `min_slots`."""
        with self._lock:
            if self._interrupts.abandoned:
                self._check_allowed("receive")
            return self._receive(min_slots)

    def _receive(self, min_slots: int | None = None) -> Batch:
        core = self._core
        pending = core.pending
        if pending is None or min_slots is not None:
            self._check_allowed("receive")
            self._first_ready.check_wanted(min_slots)
            return self._guard(self._first_ready.receive, min_slots)
        try:
            self._loop.wait_for_answers()
            return self._stepper.finish(pending, core.end_step())
        except BaseException as error:
            self._end_after(error)
            raise

    @interruptible_call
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
        with self._lock:
            return self._receive_call(self._send_call(op, name, args, kwargs or {}, slots))

    def _send_call(
        self,
        op: m.CallOp,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        slots: Sequence[int] | None,
    ) -> PendingCall:
        every = range(self.num_envs)
        try:
            chosen = every if slots is None else [every[slot] for slot in slots]
        except IndexError:
            raise IndexError(f"the slots are 0 to {every[-1]}, and {slots} names another") from None
        self._check_allowed("call")
        calls = self._requests.calls(op, name, args, kwargs, chosen)
        if calls and not self._core.started:
            self._guard(self._start)
        parts = self._core, self._loop, self._episodes, self._notices
        self._call = call = PendingCall(*parts, calls, chosen)
        self._guard(call.send)
        return call

    def _receive_call(self, call: PendingCall) -> list[Any]:
        if call is self._call:
            self._guard(call.finish)
            self._call = None
        return call.results(self._method)

    def state_dict(self) -> dict[str, Any]:
        """Every env where it is, as plain data for `load_state_dict`. No client is asked."""
        with self._lock:
            record = self._restorer().record
            self._check_allowed("step")
            seats = _checkpoint.save_seats(self._core.seats, self._policy, record)
            counts, log = self._episodes.counts(), self._episodes.log
            position, order = log.position() if log else None, self._order.position()
            saved = _checkpoint.Saved(
                **self._identity(),
                replay_from=self._options["replay_from"],
                seats=seats,
                episodes=counts,
                log=position,
                order=order,
            )
            return _checkpoint.to_plain(saved, record)

    def load_state_dict(self, state: Mapping[str, Any], envs: Envs = "replay") -> Batch:
        """Bring a new run to where `state_dict` found another. Returns its observations there.

        With `envs="reset"`, the envs get the trainer's calls again, and begin new episodes.
        """
        if envs not in get_args(Envs):
            raise ValueError(f"envs must be 'replay' or 'reset', not {envs!r}")
        with self._lock:
            restorer, saved = self._restorer(), _checkpoint.from_plain(state)
            self._check_allowed("reset")
            _checkpoint.check_fits(saved, self._identity())
            loading = Loading(saved, self._core.seats, restorer, envs == "reset")
            moves = self._episodes.plan_log(saved.log), self._order.plan(saved.order)
            batch = self._guard(self._restore, saved, loading)
            for move_file in moves:
                self._guard(move_file)
            return batch

    def _restorer(self) -> Restorer:
        if not self._options["records_steps"] or not self._policy.restorer:
            raise BridgeError(
                "To save and restore the envs, make the bridge with checkpoints=True."
            )
        return self._policy.restorer

    def _identity(self) -> dict[str, Any]:
        """What a run must have in common with the one whose checkpoint it loads."""
        observations, actions = map(_checkpoint.signature, self._layouts())
        spaces = {"observation_space": observations, "action_space": actions}
        agents = self._seats()[0].client.agents
        spaces["possible_agents"] = _checkpoint.agents_signature(agents) if agents else "none"
        return {"num_envs": self.num_envs, **spaces}

    def _restore(self, saved: _checkpoint.Saved, loading: Loading) -> Batch:
        core = self._core
        if not core.started:
            self._start()
        loading.install()
        self._episodes.restore(saved.episodes)
        pending = loading.last_step()
        self._stepper.prepare(pending)
        core.begin_step(pending)
        self._clients.restore(pending.requests, pending.step, loading.plan)
        return self._receive()

    def _method(self, name: str, slot: int) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.call("call", name, args, kwargs, [slot])[0]

    def _guard(self, action: Callable[..., T], *arguments: Any) -> T:
        try:
            return action(*arguments)
        except BaseException as error:
            self._end_after(error)
            raise

    def _end_after(self, error: BaseException) -> None:
        """The run ends, unless the error is known to have left its state whole."""
        stopped_waiting = self._interrupts.raised_in_wait or isinstance(error, WaitTimeout)
        is_contained = isinstance(error, RemoteError) and self._core.started  # not a factory's
        if is_contained or (stopped_waiting and not self._core.given_up):
            return
        interrupted = isinstance(error, (KeyboardInterrupt, SystemExit))
        if (
            self._core.state is RunState.CLOSED
            and not interrupted
            and not isinstance(error, BridgeError)
        ):
            self._core.check_health()  # a signal handler closed the sockets under us
        said = str(error).partition("\n")[0] or type(error).__name__
        self._close(f"the trainer has stopped ({printable(said).rstrip('.')})", not interrupted)

    def close(self) -> None:
        """Tell the clients to stop, end those that were launched, and free the addresses."""
        self._close("the run is over")

    def _close(self, reason: str, failed: bool = False, terminate: bool = False) -> None:
        if self._in_a_fork:  # whose sockets are the parent's
            return
        core = self._core
        core.end(reason, failed)
        with self._lock:
            if core.state is RunState.CLOSED:
                return
            atexit.unregister(self._close_at_exit)
            try:
                self._log_last_episodes(patient=not (failed or terminate))
            finally:
                core.close()
                self._episodes.close()
                self._loop.close(terminate)
                self._files.close()

    def _log_last_episodes(self, patient: bool) -> None:
        """Those that are known to have ended in a step that will now never be received."""
        core = self._core
        if self._interrupts.abandoned and core.started and patient:
            self._loop.wait_a_moment_for_answers()
            self._first_ready.receive_ready()
        if pending := core.close():
            heard = {seat: seat.reply or seat.unfinished for seat in pending.requests}
            self._stepper.abandon(pending, heard)


def _close_if_alive(reference: "weakref.ref[BridgeServer]") -> None:
    if server := reference():
        server.close()


def _disown_servers() -> None:
    """In a process that was just forked."""
    for server in _servers:
        server._in_a_fork = True
        server._lock = threading.RLock()  # the thread that held it does not exist here
        server._core.close()
        server._core.fail(
            BridgeError("This bridge belongs to another process. Make it after the fork.")
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_servers)
