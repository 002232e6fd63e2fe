"""`BridgeServer`: all that a trainer or an adapter can ask of a run."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args

from gymnasium import Space

from stepwire._errors import BridgeError
from stepwire._numbers import check_number
from stepwire._options import ServerOptions, parse_options
from stepwire._slot_arguments import check_slots
from stepwire._wire import messages as m
from stepwire._wire.arrays import Array
from stepwire.server import _checkpoint, _loading
from stepwire.server._batch import Batch
from stepwire.server._calls import PendingCall
from stepwire.server._interrupts import interruptible_call, interruptible_step
from stepwire.server._joining.run_spaces import varied_spaces
from stepwire.server._run import Run
from stepwire.server._state import RunState
from stepwire.server._stepping.requirements import require, require_of
from stepwire.server._stepping.verify import Outcomes
from stepwire.server._takeover import take_over

if TYPE_CHECKING:
    from typing_extensions import Unpack

Autoreset = Literal["same_step", "next_step", "disabled"]
Envs = Literal["replay", "reset"]

_IDLE = RunState.IDLE


class BridgeServer:
    """Steps remote env clients, in lockstep by default. docs/reference.md lists the options.

    It listens, and starts its launcher's clients, as soon as it is made. Whatever needs the
    clients waits for them. One that nobody holds any more is closed.
    """

    def __init__(self, num_envs: int | None = None, **options: "Unpack[ServerOptions]") -> None:
        self._run = run = Run(parse_options(num_envs=num_envs, **options))
        self._interrupts = run.loop.interrupts
        run.guard(take_over, run)
        run.guard(run.open)

    def __del__(self) -> None:
        if not hasattr(self, "_run") or self._run.core.state is RunState.CLOSED:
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
    def num_envs(self) -> int:
        """The number of slots."""
        return self._run.num_envs

    @property
    def addresses(self) -> list[str]:
        """Where it listens, with the ports that were bound."""
        return [str(address) for address in self._run.loop.addresses]

    @property
    def host(self) -> str:
        """Of the first address."""
        return self._run.options["addresses"][0].host

    @property
    def port(self) -> int:
        """Of the first address, as it was asked for, so 0 if a free one was to be picked."""
        return self._run.options["addresses"][0].port

    @property
    def bound_port(self) -> int:
        """Of the first address, as it was bound."""
        return self._run.loop.addresses[0].port

    @property
    def observation_space(self) -> Space[Any]:
        """Of one env."""
        return self._run.layouts()[0].space

    @property
    def action_space(self) -> Space[Any]:
        """Of one env."""
        return self._run.layouts()[1].space

    @property
    def agent_spaces(self) -> dict[Any, tuple[Space[Any], Space[Any]]]:
        """Each agent's observation and action space, in the order of an env's slots."""
        agents = self._run.seats()[0].client.agents
        pairs = zip(agents.ids, agents.spaces, strict=True) if agents else ()
        return {agent: (own.observations.space, own.actions.space) for agent, own in pairs}

    @property
    def varied_spaces(self) -> set[str]:
        """Has "observation" or "action" if the slots' bounds differ, and "agents" if theirs do."""
        return varied_spaces([seat.client for seat in self._run.seats()])

    @property
    def render_mode(self) -> str | None:
        """The first client's."""
        join = self._run.seats()[0].client.join
        return join.render_mode if join else None

    @property
    def metadata(self) -> dict[str, Any]:
        """The first client's env's."""
        return dict(self._run.seats()[0].client.metadata)

    @property
    def episode_returns(self) -> Array:
        """Each slot's return so far. After an episode's end it stands until the reset."""
        return self._run.episodes.returns.copy()

    @property
    def episode_lengths(self) -> Array:
        return self._run.episodes.lengths

    @property
    def ended(self) -> list[int]:
        """The slots whose episode has ended, and which have not been reset since."""
        return sorted(self._run.episodes.over)

    @property
    def verifying(self) -> bool:
        """Whether the option `verify` is on, so that an adapter should call `verify`."""
        return self._run.options["verify"]

    @property
    def abandoned(self) -> bool:
        """Whether Ctrl-C or `abandon` has given up a step, since the last reset or call."""
        return self._interrupts.abandoned

    @property
    def busy(self) -> bool:
        """Whether a new request would first have to wait for an abandoned step, or for a call."""
        return self._interrupts.abandoned or self._run.call is not None

    @property
    def max_concurrency(self) -> int | None:
        """The most clients that work on a step or a reset at once. Assign to it to set a limit."""
        return self._run.clients.max_concurrency

    @max_concurrency.setter
    def max_concurrency(self, clients: int | None) -> None:
        check_number("max_concurrency", clients, 1, whole=True, optional=True)
        with self._run.lock:
            self._run.clients.max_concurrency = clients
            self._run.clients.tables.outdate()

    def wait(self) -> None:
        """Block until every slot is filled. Until the first request, clients may come and go."""
        self._run.wait()

    def supports(self, feature: str) -> bool:
        """Whether every client lists a feature of docs/protocol.md."""
        return all(feature in seat.client.features for seat in self._run.seats())

    def require(self, feature: str, why: str = "", slots: Sequence[int] | None = None) -> None:
        """Raise Unsupported unless every client lists the feature, or those that hold `slots`."""
        run = self._run
        with run.lock:
            if slots is None:
                run.wait()
                require(run.core, run.options, feature, why)
            else:
                wanted = set(slots)
                require_of([s for s in run.seats() if not wanted.isdisjoint(s.slots)], feature, why)

    def status(self) -> dict[str, Any]:
        """What `stepwire status --json` shows. From another thread, it waits for the step."""
        with self._run.lock:
            return self._run.loop.status()

    @interruptible_step
    def reset(
        self, seeds: Any = None, options: Any = None, mask: Any = None, *, rebuild: bool = False
    ) -> Batch:
        """Reset all slots, or those in `mask`. `seeds` and `options` are one, or one per slot.

        With `rebuild`, their envs are first closed and made again, so nothing of theirs is left.
        """
        run = self._run
        with run.lock:
            if run.core.in_flight and not self.abandoned:
                run.check_allowed("send_some")
                pending = run.requests.reset(seeds, options, mask, rebuild)
                return run.guard(run.first_ready.reset, pending)
            run.send_reset(seeds, options, mask, rebuild)
            return run.receive()

    @interruptible_step
    def send_reset(
        self, seeds: Any = None, options: Any = None, mask: Any = None, *, rebuild: bool = False
    ) -> None:
        """Start a reset, for `recv` to finish. What is in flight is received first."""
        run = self._run
        with run.lock:
            if (run.core.pending or run.core.in_flight) and not self.abandoned:
                run.receive()
            run.send_reset(seeds, options, mask, rebuild)

    @interruptible_step
    def step(self, actions: Any, mask: Any = None, autoreset: Autoreset = "same_step") -> Batch:
        """`send`, then `recv`."""
        with self._run.lock:
            self.send(actions, mask, autoreset)
            return self._run.stepper.receive()

    # These two do what `interruptible_step` would, which costs a tenth of a small step.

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
        run, held = self._run, self._interrupts.hold()
        try:
            with run.lock:
                if slots is not None:
                    run.send_some(actions, slots, mask, autoreset)
                    return
                if run.core.state is not _IDLE or not run.core.is_clear:
                    run.check_allowed("step")
                run.stepper.step(actions, mask, autoreset)
        finally:
            if held:
                self._interrupts.release()

    def recv(self, min_slots: int | None = None) -> Batch:
        """Finish all that `send` started, or only the first clients to make up `min_slots`."""
        run, held = self._run, self._interrupts.hold()
        try:
            with run.lock:
                if min_slots is None and run.core.pending and run.core.is_clear:
                    return run.stepper.receive()
                if self._interrupts.abandoned:
                    run.check_allowed("receive")
                return run.receive(min_slots)
        finally:
            if held:
                self._interrupts.release()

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
        run = self._run
        with run.lock:
            run.check_allowed("step")
            ending = autoreset, max_episode_steps, ignore_terminations
            pending = run.requests.chunk(actions, *ending, seeds)
            asks = success_keys or every_step
            if asks and not run.requests.ask_for_sub_steps(pending, success_keys, every_step):
                return run.stepper.run_in_parts(pending)
            run.stepper.chunk(pending)
            return run.receive()

    @interruptible_call
    def call(
        self,
        op: m.CallOp,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        slots: Sequence[int] | None = None,
        *,
        layer: m.Layer | None = None,
    ) -> list[Any]:
        """Do `op` to the attribute `name` in each slot. A set takes one argument for each slot.

        "get" gives a stand-in for a method, which calls it remotely. With `layer`, the attribute
        is looked for only in the outermost wrapper, or only in the env beneath them all.
        """
        with self._run.lock:
            return self._results(self._run.send_call(op, name, args, kwargs or {}, slots, layer))

    @interruptible_call
    def send_call(
        self,
        op: m.CallOp,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Callable[[], list[Any]]:
        """Start a `call` in all slots. Returns the function that waits for its results."""
        with self._run.lock:
            call = self._run.send_call(op, name, args, kwargs or {}, None, None)
        return partial(self._wait_for_results, call)

    @interruptible_call
    def _wait_for_results(self, call: PendingCall) -> list[Any]:
        with self._run.lock:
            self._run.guard(self._run.core.check_health)
            return self._results(call)

    def _results(self, call: PendingCall) -> list[Any]:
        self._run.finish_call(call)
        return call.results(self._method)

    def _method(self, name: str, slot: int) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.call("call", name, args, kwargs, [slot])[0]

    @contextlib.contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """Once so long has passed in the block, a wait for answers raises WaitTimeout."""
        loop = self._run.loop
        with self._run.lock:
            try:
                loop.limit = seconds, monotonic()
                yield
            finally:
                loop.limit = None

    def abandon(self) -> None:
        """The trainer will not receive the step or reset that it has sent, so it must reset."""
        self._interrupts.abandon()

    @interruptible_step
    def verify(
        self, observations: Any, finals: Mapping[int, Any], outcomes: Outcomes, folded: bool = False
    ) -> None:
        """If `verifying`, compare what an adapter is about to hand over with what the envs gave.

        `finals` has the final observations by slot.
        `outcomes` is the rewards and both flags, with None for any that the trainer does not see.
        With `folded`, termination hides truncation and rewards are float32, as in SB3.
        """
        run = self._run
        if run.core.state in (RunState.JOINING, RunState.NEEDS_RESET):
            raise BridgeError("There is no batch to verify. Reset or step first.")
        if verifier := run.stepper.verifier:
            run.guard(verifier.check, observations, finals, outcomes, folded)

    def finish_episodes(self, slots: Sequence[int]) -> None:
        """Count and log these slots' episodes as finished, at an adapter's own step limit."""
        run = self._run
        with run.lock:
            going_on = set(check_slots(slots, run.num_envs)) - run.episodes.over.keys()
            run.episodes.finish(sorted(going_on))
            if run.core.pending:
                run.core.pending.is_plain = False
            run.guard(run.episodes.write)

    def state_dict(self) -> dict[str, Any]:
        """Every env where it is, as plain data for `load_state_dict`. No client is asked."""
        with self._run.lock:
            return _checkpoint.save(self._run)

    def load_state_dict(self, state: Mapping[str, Any], envs: Envs = "replay") -> Batch:
        """Bring a new run to where `state_dict` found another. Returns its observations there.

        With `envs="reset"`, the envs get the trainer's calls again, and begin new episodes.
        """
        if envs not in get_args(Envs):
            raise ValueError(f"envs must be 'replay' or 'reset', not {envs!r}")
        with self._run.lock:
            return _loading.load(self._run, state, envs == "reset")

    def save_log(self) -> bytes | None:
        """Where the episode log stands, for a run that is restored by repeating its steps."""
        with self._run.lock:
            return _checkpoint.save_log(self._run)

    def restore_log(self, saved: bytes | None) -> None:
        """Once those steps have been repeated, take the log back to there."""
        with self._run.lock:
            _checkpoint.restore_log(self._run, saved)

    def close(self, *, terminate: bool = False) -> None:
        """Tell the clients to stop, end those that were launched, and free the addresses.

        With `terminate`, launched clients get no time to finish.
        """
        self._run.close(terminate=terminate)
