"""The fingerprint of one env: its layers' attributes, and what it shares with its process."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stepwire._client.apis.inspecting import class_names
from stepwire._client.apis.layers import wrappers_of
from stepwire._client.fingerprints.kinds import Unseen, attributes_of, compiled_base
from stepwire._client.fingerprints.parts import Parts, read_clocks
from stepwire._client.fingerprints.shared import SharedState
from stepwire._client.fingerprints.walking import Walk
from stepwire._client.saving import monitors
from stepwire._client.saving.saved_state import SavedState, saves_itself
from stepwire._wire import messages as m

_CHECKS = ("checked_reset", "checked_step", "checked_render", "checked_data_reuse")
# By class, attributes that no result is worked out from. The logbook restores a Monitor's.
_LEFT_OUT = {
    "gymnasium.Wrapper": ("_cached_spec",),
    "gymnasium.PassiveEnvChecker": (*_CHECKS, "_previous_data"),
    "gym.PassiveEnvChecker": _CHECKS,
    "gymnasium.AtariPreprocessing": ("game_over",),
    monitors.MONITOR: ("t_start", "results_writer", *monitors.LISTS),
}


class _Layer(NamedTuple):
    layer: Any
    label: str
    left_out: frozenset[str]
    excused: bool  # its `state_dict` answers for what cannot be seen
    is_compiled: bool
    parts: Parts

    def values(self) -> dict[str, Any]:
        values = attributes_of(self.layer)
        if self.left_out:
            whole, values = values, {k: v for k, v in values.items() if k not in self.left_out}
            if "results_writer" in self.left_out:
                values["episode_returns"] = len(whole["episode_returns"])
        return values


class Fingerprinter:
    """It owns the digests of one env as it was made."""

    def __init__(
        self, index: int, env: Any, saved: SavedState, shared: SharedState, alone: bool
    ) -> None:
        """It is `alone` if its client has no other env."""
        self._index, self._saved, self._shared, self._alone = index, saved, shared, alone
        self._wrappers = wrappers_of(env)
        self._layers: list[_Layer] = []
        shared.meet_layers(self._wrappers)
        walk = self.walk()
        for layer in self._wrappers:
            label = type(layer).__name__
            if same := sum(type(each.layer).__name__ == label for each in self._layers):
                label += f" {same + 1}"
            names = frozenset(n for kind in class_names(layer) for n in _LEFT_OUT.get(kind, ()))
            is_compiled = compiled_base(type(layer)) is not None
            each = _Layer(layer, label, names, saves_itself(layer), is_compiled, Parts())
            self._layers.append(each)
            each.parts.note_as_made(each.values(), walk)
        shared.note_as_made(Walk((), shared.meet))

    def across(
        self, reset: Callable[..., Any], arguments: dict[str, Any]
    ) -> tuple[Any, m.Fingerprint]:
        """What the env's reset returns, and its fingerprint just after."""
        logbook = self._saved.logbook
        if logbook.has_set_generators:
            self._shared.count_draws_from_here()
            logbook.has_set_generators = False
        logbook.write()
        clocks = read_clocks()
        return reset(**arguments), self.take(clocks)

    def take(self, clocks: Sequence[float] = ()) -> m.Fingerprint:
        """`clocks` is their readings from before the reset that has just been made."""
        try:
            own, shared = self._own_changes(clocks), self._shared_changes()
        except Unseen as error:
            return m.Fingerprint(self._index, unseen=m.as_unicode(str(error)))
        except RuntimeError:  # an attribute has been added while they were being read
            return m.Fingerprint(self._index, unseen="another thread keeps changing it")
        # A server compares the two as one, and an attribute may have the name of its class's.
        shared = {f"{n} of the class" if n in own else n: digest for n, digest in shared.items()}
        return m.Fingerprint(self._index, own, shared)

    def values(self) -> dict[str, Any]:
        """All that a fingerprint looks at, other than the global generators, by its name there."""
        own = {f"{e.label}.{name}": v for e in self._layers for name, v in e.values().items()}
        return own | self._shared.values() | own  # an attribute hides its class's of that name

    def walk(self) -> Walk:
        """For one look at the env's values."""
        return Walk(self._wrappers, self._shared.meet)

    def _own_changes(self, clocks: Sequence[float]) -> dict[str, int]:
        walk, changed = self.walk(), dict[str, int]()
        for each in self._layers:
            if each.is_compiled and not each.excused:
                raise Unseen(f"{each.label} is written in a compiled language")
            try:
                changes = each.parts.changes(each.values(), walk, clocks, each.excused)
            except Unseen as error:
                raise Unseen(f"{each.label}.{error}") from None
            changed |= {f"{each.label}.{name}": digest for name, digest in changes.items()}
        if shrunk := self._saved.files.shrunk:
            changed[f"the file at {shrunk}"], self._saved.files.shrunk = 0, ""
        return changed

    def _shared_changes(self) -> dict[str, int]:
        walk = Walk((), self._shared.meet)
        values, generators = self._shared.changes(walk, self._layers[-1].excused)
        if generators and not self._alone:  # so each one's draws depend on the others' episodes
            raise Unseen(f"the envs of its client share {min(generators)}")
        return values | generators
