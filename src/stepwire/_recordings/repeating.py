"""One env that is asked again what a recording says, by a client's own code, and is checked."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from stepwire._client.apis.layers import has_agents
from stepwire._client.making import EnvSource, close_envs, make_envs
from stepwire._client.saving.saved_state import SavedState
from stepwire._client.serving import worker
from stepwire._client.serving.agent_envs import AgentEnvs
from stepwire._client.serving.envs import EnvList
from stepwire._errors import BridgeError, Diverged
from stepwire._records.recording_format import Asked, Header, has_pickle, parts_of
from stepwire._wire import digests, values
from stepwire._wire import messages as m
from stepwire._wire.features import Feature
from stepwire._wire.layout import Layout
from stepwire._wire.private_names import private_name
from stepwire._wording import printable

_replace = msgspec.structs.replace
_ANY_SIZE = 1 << 40


class Watcher(Protocol):
    """It sees what one slot's env takes and gives, before the env can change that again."""

    def saw_reset(self, arguments: Mapping[str, Any], observation: Any) -> None: ...
    def saw_action(self, action: Any) -> None: ...
    def saw_result(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any
    ) -> None: ...


class _Watched:
    def __init__(self, runner: Any, watcher: Watcher) -> None:
        self._runner, self._watcher = runner, watcher

    def reset(self, **arguments: Any) -> Any:
        result = self._runner.reset(**arguments)
        self._watcher.saw_reset(arguments, result[0])
        return result

    def step(self, action: Any) -> Any:
        self._watcher.saw_action(action)
        result = self._runner.step(action)
        self._watcher.saw_result(*result[:4])
        return result


class _AnyWrappers(SavedState):
    """For an env that may lack wrappers which change no result, such as SB3's Monitor."""

    def restore(self, saved: Any) -> None:
        if isinstance(saved, list) and len(saved) > 1 and len(saved) - 2 != len(self._layers):
            saved = [saved[0], saved[-1]]
        super().restore(saved)


class _Repeating(EnvList):
    leads = False  # whether its env was its client's first, which saved the global generators

    def saved_state(self, index: int) -> SavedState:
        whole = self.whole_env(index)
        return super().saved_state(index) if whole is None else _AnyWrappers(whole, self.leads)

    def watch(self, watchers: Sequence[Watcher]) -> None:
        self._runners = list(map(_Watched, self._digesting, watchers))


class _RepeatingAgents(_Repeating, AgentEnvs):
    pass


class Maker:
    """Makes the env of a slot, as a client would."""

    def __init__(self, source: EnvSource, kwargs: Mapping[str, Any], header: Header) -> None:
        self._source, self._kwargs, self._header = source, kwargs, header
        count = header.num_envs // header.slots_per_env
        if isinstance(source, (list, tuple)) and len(source) != count:
            raise ValueError(f"env has {len(source)} factories, and the run had {count} envs")

    def make(self, slot: int) -> _Repeating:
        source, header = self._source, self._header
        if not (isinstance(source, str) or callable(source)):
            source = source[slot // header.slots_per_env]
        made = make_envs(source, None, self._kwargs, slot)
        if not isinstance(made, list):
            made.close()
            raise BridgeError(
                "Episodes are lived again one by one, so name a factory of single envs."
            )
        with contextlib.ExitStack() as undo:
            undo.callback(close_envs, made)
            envs = (_RepeatingAgents if has_agents(made[0]) else _Repeating)(made)
            ours = envs.size, parts_of(envs.observations), parts_of(envs.actions)
            theirs = header.slots_per_env, header.observations, header.actions
            if ours != theirs:
                raise BridgeError(
                    f"This env has {_in_words(*ours)}, and the recording's had "
                    f"{_in_words(*theirs)}. Make it as the run did, with the same wrappers."
                )
            undo.pop_all()
        return envs


def _in_words(slots: int, observations: list[Any], actions: list[Any]) -> str:
    agents = [f"{slots} agents"] if slots > 1 else []
    return printable(", ".join([*agents, *map(str, observations), *map(str, actions)]))


class RepeatedEnv:
    """It owns one new env, for the slots of its agents. Its events are narrowed to those."""

    def __init__(
        self,
        envs: _Repeating,
        header: Header,
        leads: bool,
        trust: bool,
        watchers: Sequence[Watcher],
    ) -> None:
        self._envs, self._trust, self._watchers, envs.leads = envs, trust, watchers, leads
        features = [Feature.DIGEST, *[Feature.CONTAIN_ERRORS] * header.contains_errors]
        envs.prepare(features, values.ANY_DEPTH, trust)
        envs.watch(watchers)
        self.env = envs.whole_env(0)
        self.observations: Layout = envs.observations
        self.actions: Layout = envs.actions
        self.close: Callable[[], None] = envs.close
        self.is_new = True  # until its first reset, after which its state follows from its past

    def repeat(self, event: Asked) -> None:
        request: Any = event.request
        if isinstance(request, m.Call):
            self._call(event, self._restoring(request, event) if self.is_new else request)
            return
        if type(request) is m.Reset and self.is_new:
            request, self.is_new = self._restoring(request, event), event.fails
        reply = self._ask(request, event)
        if event.digests:
            found = digests.read_records(reply.digests, m.length_of(request))
            if difference := digests.first_difference(event.records(), found):
                raise self._differs(event, *difference)

    def skip_to(self, event: Asked) -> None:
        """Begin the episode that it begins, from the state that the env saved before that."""
        seeds, options = (getattr(event.request, name, None) for name in ("seeds", "options"))
        keywords = getattr(event.request, "keywords", {})  # an automatic reset has none
        reset = self._restoring(m.Reset(seeds, options, keywords=keywords), event)
        found = digests.read_records(self._ask(reset, event).digests, 1)["observation"]
        self.is_new = False
        for env in (found != event.records()["observation"]).nonzero()[0].tolist():
            raise self._differs(event, env, "observation")

    def _restoring(self, request: Any, event: Asked) -> Any:
        states = dict(enumerate(request.saved_states or ())) | dict(reversed(event.states))
        return _replace(request, saved_states=[states.get(env) for env in range(event.count)])

    def _call(self, event: Asked, call: m.Call) -> None:
        # These are meant to change nothing, and this env may have another render mode.
        is_optional = event.read or call.name == "render"
        if not self._trust and _is_private(call):
            if is_optional:
                return
            raise _needs_trust(event, f"a call of the private '{printable(call.name, 100)}'")
        if event.begun():  # only its result has the first observation
            results, self.is_new = self._ask(call, event, quiet=False).values, False
            for env, result in zip(call.envs, self._envs.codec.unpack_each(results), strict=True):
                self._watchers[env].saw_reset({}, result[0])
        else:
            self._ask(call, event, is_optional)

    def _ask(self, request: Any, event: Asked, may_fail: bool = False, quiet: bool = True) -> Any:
        if not self._trust and _holds_values(request) and has_pickle(request):
            raise _needs_trust(event, "a pickled value")
        message, _ = worker.run(self._envs, _replace(request, quiet=quiet), None, _ANY_SIZE)
        reply = m.unpack_message(m.FROM_CLIENT, [message])
        if may_fail or (type(reply) is m.Failure) == event.fails:
            return reply
        if event.fails:
            raise self._error(event, 0, "the env did not raise where the run's did")
        words = printable(reply.traceback or reply.message, 20_000, lines=True).rstrip()
        raise self._error(event, reply.env or 0, f"the env raised:\n\n{words}\n\nThe run's did not")

    def _differs(self, event: Asked, env: int, field: str) -> Diverged:
        error = self._error(event, env, f"the {field} differs")
        error.field = field
        return error

    def _error(self, event: Asked, env: int, what: str) -> Diverged:
        slot, step = event.first + env, event.after_of(env) + event.steps()
        text = f"The env does not repeat slot {slot} of the recording: at step {step}, {what}."
        return Diverged(text, slots=[slot], step=step)


def _holds_values(request: Any) -> bool:
    """The bytes of an array of actions could spell anything."""
    actions = getattr(request, "actions", None)
    return actions is None or list in map(type, actions)


def _is_private(call: m.Call) -> bool:
    return bool(private_name(call.op, call.name, call.args, call.kwargs))


def _needs_trust(event: Asked, what: str) -> BridgeError:
    return BridgeError(
        f"At step {event.after_of(0) + event.steps()} the recording has {what}, which could run "
        "any code. If you trust whoever made the file, pass --trust, or trust=True in Python."
    )
