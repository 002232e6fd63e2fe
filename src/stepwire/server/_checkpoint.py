"""A run's state as plain data: its record, and the count of episodes."""

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from stepwire._errors import BridgeError
from stepwire._records.order_reader import OrderPosition
from stepwire._records.position import LogPosition
from stepwire._records.versions import check_version
from stepwire._wire import messages as m
from stepwire._wire.agents import Agents
from stepwire._wire.layout import Layout
from stepwire._wording import printable
from stepwire.server._recovery.policy import Policy
from stepwire.server._recovery.record import Record
from stepwire.server._recovery.restoring import Restorer
from stepwire.server._run import Run
from stepwire.server._state import Seat
from stepwire.server._stepping.episodes import EpisodeCounts
from stepwire.server._stepping.recorder import RecordingPosition

FORMAT, VERSION = "stepwire envs", 2


class Unsettled(BridgeError):
    """The envs cannot be saved now, but can after their next step."""


class SavedSeat(msgspec.Struct):
    first_slot: int
    size: int
    entries: list[msgspec.Raw]  # its journal's. In version 1 with "start", its whole history.
    gap: str = ""  # why they do not make up its present episodes
    calls_gap: str = ""  # why they do not even hold all its calls
    fingerprints: list[m.Fingerprint] = []

    @property
    def slots(self) -> range:
        return range(self.first_slot, self.first_slot + self.size)


class Saved(msgspec.Struct):
    """What the `data` holds, as msgpack. Version 1 lacks the fields that have a default."""

    num_envs: int
    observation_space: str
    action_space: str
    possible_agents: str
    replay_from: str
    seats: list[SavedSeat]
    episodes: EpisodeCounts
    log: LogPosition | None
    order: OrderPosition | None = None
    history: list[memoryview] = []  # the pieces of its file, if it was kept
    logbooks: list[memoryview] = []
    recording: RecordingPosition | msgspec.UnsetType = msgspec.UNSET


def save(run: Run) -> dict[str, Any]:
    record = restorer_of(run).record
    run.check_allowed("step")
    seats, log = _save_seats(run.core.seats, run.policy, record), run.episodes.log
    saved = Saved(
        **_identity(run),
        replay_from=run.options["replay_from"],
        seats=seats,
        episodes=run.episodes.counts(),
        log=log.position() if log else None,
        order=run.order.position(),
        recording=run.recorder.position() if run.recorder else msgspec.UNSET,
    )
    return _to_plain(saved, record)


def save_log(run: Run) -> bytes | None:
    log = run.episodes.log
    return m.to_msgpack((run.episodes.counts(), log.position())) if log else None


def restore_log(run: Run, saved: bytes | None) -> None:
    if saved and run.episodes.log:
        counts, position = msgspec.msgpack.decode(saved, type=tuple[EpisodeCounts, LogPosition])
        move_file = run.episodes.plan_log(position)
        run.episodes.restore(counts)
        move_file()


def restorer_of(run: Run) -> Restorer:
    if not run.options["records_steps"] or not run.policy.restorer:
        raise BridgeError("To save and restore the envs, make the bridge with checkpoints=True.")
    return run.policy.restorer


def _identity(run: Run) -> dict[str, Any]:
    """What a run must have in common with the one whose checkpoint it loads."""
    observations, actions = map(signature, run.layouts())
    agents = run.seats()[0].client.agents
    return {
        "num_envs": run.num_envs,
        "observation_space": observations,
        "action_space": actions,
        "possible_agents": _agents_signature(agents) if agents else "none",
    }


def signature(layout: Layout) -> str:
    """Text that differs if the spaces do, and not with the version of Gymnasium that has them."""

    def bounds(space: Any) -> str:
        names = [name for name in ("low", "high", "n", "nvec", "start") if hasattr(space, name)]
        return xxh3_64_hexdigest(b"".join(np.asarray(getattr(space, n)).tobytes() for n in names))

    return "; ".join(
        f"{leaf.name} {leaf.dtype} {leaf.shape} with bounds {bounds(leaf.space)[:8]}"
        for leaf in layout.leaves
    )


def _agents_signature(agents: Agents) -> str:
    each = "".join(signature(layout) for spaces in agents.spaces for layout in spaces)
    each += "".join(map(str, agents.ids))  # of which a message shows only the first
    return f"{agents} with spaces {xxh3_64_hexdigest(each.encode())[:8]}"


def _save_seats(seats: list[Seat], policy: Policy, record: Record) -> list[SavedSeat]:
    saved = []
    for seat in seats:
        journal, gap, no_history = (
            record.of(seat),
            record.journal_gap(seat),
            record.history.file.gap,
        )
        if gap and no_history:
            why = f"{gap} {record.whole_history_gap()}"
            raise BridgeError(f"The envs of client {seat} cannot be saved now. {why}")
        if why := policy.unsettled(seat):
            raise Unsettled(f"The envs of client {seat} cannot be saved now. {why}")
        entries = [msgspec.Raw(m.to_msgpack(entry)) for entry in journal.entries()]
        fingerprints = list(filter(None, journal.fingerprints.values()))
        gaps = gap, journal.gap(calls_alone=True)
        saved.append(SavedSeat(seat.start, seat.size, entries, *gaps, fingerprints))
    return saved


def _to_plain(saved: Saved, record: Record) -> dict[str, Any]:
    """With the record's files, which are copied only once."""
    with contextlib.ExitStack() as files:
        for name, kept in (("history", record.history), ("logbooks", record.logbooks)):
            if not kept.file.gap:
                setattr(saved, name, files.enter_context(kept.pieces()))
        data = m.to_msgpack(saved)
    return {"format": FORMAT, "version": VERSION, "data": data, "digest": xxh3_64_hexdigest(data)}


def from_plain(state: Any) -> Saved:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise BridgeError("This is not a checkpoint that stepwire's state_dict() has made.")
    check_version(state.get("version"), VERSION)
    data = state.get("data")
    if not isinstance(data, bytes) or xxh3_64_hexdigest(data) != state.get("digest"):
        raise BridgeError("The checkpoint is damaged: its data is not what was saved. Use another.")
    return msgspec.msgpack.decode(data, type=Saved)


def check_fits(saved: Saved, run: Run) -> None:
    for name, ours in _identity(run).items():
        if (theirs := getattr(saved, name)) != ours:
            raise BridgeError(
                f"The checkpoint is of a run with another {name}: {printable(theirs)}, where this "
                f"one has {printable(ours)}. Make the envs as they were made then."
            )
