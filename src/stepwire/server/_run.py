"""The life of a run, from listening to closing on any fatal fault."""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

from stepwire._errors import BridgeError, RemoteError
from stepwire._options import Options
from stepwire._records.log_writer import EpisodeLog
from stepwire._records.order import OrderFiles
from stepwire._wire import messages as m
from stepwire._wire.layout import Layout
from stepwire._wording import printable
from stepwire.server._batch import Batch
from stepwire.server._calls import PendingCall
from stepwire.server._deadlines import WaitTimeout
from stepwire.server._event_loop import EventLoop
from stepwire.server._first_ready import FirstReady
from stepwire.server._interrupts import interruptible_call
from stepwire.server._notices import Notices
from stepwire.server._policies import choose_policy
from stepwire.server._state import RUN_STATES, Core, RunState, Seat
from stepwire.server._status import StatusTracker
from stepwire.server._stepper import Stepper
from stepwire.server._stepping.buffers import BatchBuffers
from stepwire.server._stepping.counting import Counting
from stepwire.server._stepping.episodes import Episodes
from stepwire.server._stepping.recorder import Recorder
from stepwire.server._stepping.requests import RequestBuilder
from stepwire.server._stepping.requirements import require_for_options
from stepwire.server._stepping.verify import Verifier

logger = logging.getLogger("stepwire")

T = TypeVar("T")

runs: "weakref.WeakSet[Run]" = weakref.WeakSet()  # of this process


class Run:
    """It owns the parts of a server, and is the only code that drives a request through them.

    Whoever calls a method holds `lock`, except for `open`, `wait`, `seats` and `close`.
    """

    requests: RequestBuilder  # once the spaces are fixed
    stepper: Stepper  # once the run has started
    first_ready: FirstReady  # likewise
    order: OrderFiles  # once it is open

    def __init__(self, options: Options) -> None:
        self.options, self.num_envs = options, options["num_envs"]
        self.episodes = Episodes(self.num_envs)
        self._files = ExitStack()
        self.recorder = None if options["recording"] is None else Recorder(options, self.episodes)
        self.policy = choose_policy(options, self.episodes.over, self._files, self.recorder)
        self.core = Core(self.num_envs, self.policy, options["max_restarts"])
        self.core.listener = self.recorder
        self._notices, status = Notices(), StatusTracker(self.core, self.episodes)
        self.loop = loop = EventLoop(options, self.core, status, self._notices)
        self.clients, self.lock, self._interrupts = loop.clients, loop.lock, loop.interrupts
        self.call: PendingCall | None = None  # which the envs may still be working on
        self._spaces: tuple[Layout, Layout] | None = None
        self.in_a_fork = False
        runs.add(self)
        atexit.register(self.close)

    def open(self) -> None:
        """Open its files, listen, and start its launcher's clients."""
        options = self.options
        orders = options["record_order"], options["follow_order"], options["records_steps"]
        self.order = OrderFiles(*orders, self._files)
        if options["episode_log"]:
            self.episodes.log = EpisodeLog(options["episode_log"])
        if self.recorder:
            self.recorder.open(self._files)
        self.loop.open()

    @interruptible_call
    def wait(self) -> None:
        """Until every slot is filled."""
        with self.lock:
            if not self.core.started:
                self.guard(self.loop.wait_for_clients)
                if self._spaces is None:
                    self.num_envs = self.core.num_envs
                    self.episodes.resize(self.num_envs)
                    fixed = self.loop.admission.run_spaces
                    assert fixed.observations and fixed.actions
                    self._spaces = fixed.observations, fixed.actions
                    parts = self.options, self.core, self.episodes
                    self.requests = RequestBuilder(*parts, fixed.actions)
                self.guard(require_for_options, self.core, self.options)
                if self.recorder:
                    self.recorder.describe(self.core.seats, *self._spaces)

    def layouts(self) -> tuple[Layout, Layout]:
        """Of one env's observation and action."""
        self.wait()
        assert self._spaces
        return self._spaces

    def seats(self) -> list[Seat]:
        if not self.core.started:
            self.wait()
        return self.core.seats

    def send_reset(self, seeds: Any, options: Any, mask: Any, rebuild: bool) -> None:
        self.check_allowed("reset" if mask is None or np.all(mask) else "step")
        pending = self.requests.reset(seeds, options, mask, rebuild)
        if not self.core.started:
            self.guard(self.start)
        if self.recorder:
            self.recorder.begin()
        self.stepper.send(pending)

    def send_some(self, actions: Any, slots: Any, mask: Any, autoreset: str) -> None:
        self.check_allowed("send_some")
        self.guard(self.first_ready.send, self.stepper.step_some(actions, slots, mask, autoreset))

    def check_allowed(self, event: str) -> None:
        """Raise unless the trainer may do this now. The lock must be held until it is done."""
        core = self.core
        if core.ending or core.fault:
            self.guard(core.check_health)
        if self.call or self._interrupts.abandoned:
            self._catch_up(event)
        if event not in RUN_STATES[core.state]:
            core.check_allowed(event)
            self.wait()
        core.is_clear = event != "call" and not (core.ending or core.fault)

    def _catch_up(self, event: str) -> None:
        """Finish what the trainer has stopped waiting for, so that it is counted and logged."""
        core, interrupts = self.core, self._interrupts
        if interrupts.abandoned:  # a refusal need not wait for the envs
            core.check_allowed(event, RunState.NEEDS_RESET)
        if call := self.call:
            self.finish_call(call)
            if call.error:
                logger.warning("In a call that nobody waited for: %s", call.error)
        if interrupts.abandoned:
            try:
                if core.pending:
                    self.receive()
                elif core.in_flight:
                    self.guard(self.first_ready.receive, None)
            except RemoteError as error:
                logger.warning("In a step that nobody waited for: %s", error)
            core.abandon()
            interrupts.abandoned = False

    def start(self) -> None:
        observations, actions = self.layouts()
        core, options = self.core, self.options
        verifier = Verifier(core.seats, observations, actions) if options["verify"] else None
        # A client that has been replaced might wake up and write into a batch, unless it is dead.
        private = self.policy.needs_observations or (
            self.policy.replaces and not self.clients.fleet
        )
        region = (
            None if private else next(filter(None, map(self.clients.region_of, core.seats)), None)
        )
        buffers = BatchBuffers.if_large(observations, core.num_envs, region)
        self.loop.allow_tables((observations, actions), buffers)
        self.requests.spin = self.loop.spin
        counting = Counting(self.episodes, self._notices)
        self.stepper = Stepper(
            core,
            self.loop,
            self.requests,
            counting,
            observations,
            verifier,
            buffers,
            self._end_after,
            self.recorder,
        )
        self.first_ready = FirstReady(core, self.loop, self.stepper, self.episodes, self.order)
        core.start(self.requests.request_for)

    def receive(self, min_slots: int | None = None) -> Batch:
        if self.core.pending and min_slots is None:
            return self.stepper.receive()
        self.check_allowed("receive")
        self.guard(self.clients.tables.divide)
        self.first_ready.check_wanted(min_slots)
        return self.guard(self.first_ready.receive, min_slots)

    def send_call(
        self,
        op: m.CallOp,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        slots: Sequence[int] | None,
        layer: m.Layer | None,
    ) -> PendingCall:
        every = range(self.num_envs)
        try:
            chosen = every if slots is None else [every[slot] for slot in slots]
        except IndexError:
            raise IndexError(f"the slots are 0 to {every[-1]}, and {slots} names another") from None
        self.check_allowed("call")
        calls = self.requests.calls(op, name, args, kwargs, chosen, layer)
        if calls and not self.core.started:
            self.guard(self.start)
        parts = self.core, self.loop, self.episodes, self._notices
        self.call = call = PendingCall(*parts, calls, chosen)
        self.guard(call.send)
        return call

    def finish_call(self, call: PendingCall) -> None:
        if call is self.call:
            self.guard(call.finish)
            self.call = None
            if self.recorder:
                self.guard(self.recorder.flush)

    def guard(self, action: Callable[..., T], *arguments: Any) -> T:
        try:
            return action(*arguments)
        except BaseException as error:
            self._end_after(error)
            raise

    def _end_after(self, error: BaseException) -> None:
        """The run ends, unless the error is known to have left its state whole."""
        stopped_waiting = self._interrupts.raised_in_wait or isinstance(error, WaitTimeout)
        is_contained = isinstance(error, RemoteError) and self.core.started  # not a factory's
        if is_contained or (stopped_waiting and not self.core.given_up):
            return
        interrupted = isinstance(error, (KeyboardInterrupt, SystemExit))
        if (
            self.core.state is RunState.CLOSED
            and not interrupted
            and not isinstance(error, BridgeError)
        ):
            self.core.check_health()  # a signal handler closed the sockets under us
        said = str(error).partition("\n")[0] or type(error).__name__
        self.close(f"the trainer has stopped ({printable(said).rstrip('.')})", not interrupted)

    def close(
        self, reason: str = "the run is over", failed: bool = False, terminate: bool = False
    ) -> None:
        if self.in_a_fork:  # whose sockets are the parent's
            return
        core = self.core
        core.end(reason, failed)
        with self.lock:
            if core.state is RunState.CLOSED:
                return
            atexit.unregister(self.close)
            try:
                self._log_last_episodes(patient=not (failed or terminate))
            finally:
                core.close()
                self.episodes.close()
                self.loop.close(terminate)
                self._files.close()

    def _log_last_episodes(self, patient: bool) -> None:
        """Those that are known to have ended in a step that will now never be received."""
        core = self.core
        self.clients.tables.divide()
        if self._interrupts.abandoned and core.started and patient:
            self.loop.wait_a_moment_for_answers()
            self.first_ready.receive_ready()
        if pending := core.close():
            heard = {seat: seat.reply or seat.unfinished for seat in core.seats}
            self.stepper.give_up(pending, heard)


def _disown_runs() -> None:
    """In a process that was just forked."""
    for run in runs:
        run.in_a_fork = True
        run.lock = threading.RLock()  # the thread that held it does not exist here
        run.core.close()
        run.core.fail(
            BridgeError("This bridge belongs to another process. Make it after the fork.")
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_runs)
