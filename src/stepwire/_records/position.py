"""Finds a checkpoint's own rows in the episode log and its `.undone` file.

A row stays in the log until a load takes it out, and adds it to `.undone`. So a checkpoint's row
for a slot's episode is the first that has been added there since it was saved, or else the log's.
What is found in this way is checked against the checkpoint's tally.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepwire._errors import BridgeError
from stepwire._records.log_format import Table, parse_rows
from stepwire._records.log_reader import LogFile, Rows
from stepwire._records.undone import Piece, Undone
from stepwire._wording import printable

# It ends the first row that a load adds to the rows of earlier loads. A CSV reader sees no change.
_NEW_LOAD = b"\r\n"
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Tally(NamedTuple):
    """A digest of rows' values, which stays if a spreadsheet sorts them or spells them otherwise.

    Checkpoints hold it, so the arithmetic must never change.
    """

    rows: int = 0
    digest: int = 0

    def plus(self, table: Table) -> "Tally":
        values = np.where(np.isnan(table), np.nan, table + 0.0)  # one nan, and one zero
        hashes = np.ones(len(table), np.uint64)
        for column in values.view(np.uint64).T:
            hashes ^= column
            for _ in range(2):
                hashes ^= hashes >> np.uint64(32)
                hashes *= _MULTIPLIER
        return Tally(self.rows + len(table), (self.digest + int(hashes.sum())) % 2**64)


class LogPosition(NamedTuple):
    """How far a log had got when a checkpoint was saved."""

    earlier_steps: int  # of the runs before the one that saved it
    episodes: dict[int, int]  # by slot
    tally: Tally | None = None  # the first release's checkpoints have none
    undone_size: int = 0


class Route(NamedTuple):
    """What takes a log to a position."""

    tally: Tally  # of the log once it is there
    cut: int | None = None  # the size in bytes that it is cut to
    leaving: Iterable[bytes] = ()  # the rows after the cut
    returning: Sequence[Piece] = ()  # of `.undone`
    lacks_rows: bool = False


def highest_episodes(table: Table) -> dict[int, int]:
    slots, which = np.unique(table[:, 1], return_inverse=True)
    highest = np.zeros(len(slots))
    np.maximum.at(highest, which, table[:, 2])
    return dict(zip(map(int, slots), map(int, highest), strict=True))


def find_route(path: Path, undone: Undone, position: LogPosition) -> Route:
    def refusal(cause: str) -> BridgeError:
        return BridgeError(
            f"The episode log {printable(path)} cannot follow the checkpoint, since {cause}, or "
            "give episode_log another path."
        )

    log = LogFile(path)
    back = _cut_after(log, position.episodes, undone)
    if back and position.tally is None:
        return back._replace(lacks_rows=back.tally.rows < sum(position.episodes.values()))
    if back and back.tally == position.tally:
        return back
    if position.tally:
        try:
            since = _pieces(undone, position.undone_size, position.episodes)
            route = _through(undone, *since, log, position.tally)
            if not route and position.undone_size:  # it may have been deleted, and begun again
                ever = _pieces(undone, 0, position.episodes)
                route = _through(undone, *ever, log, position.tally)
        except OSError as error:
            raise refusal(f"{printable(error)}. Make that file readable") from None
        if route:
            return route
        if back and not back.tally.rows and not since[0]:  # a new log begins at the checkpoint
            return back._replace(lacks_rows=True)
    if not back:
        raise refusal("its later rows are not at its end. Sort it by step")
    raise refusal(
        "it does not hold the episodes of the checkpoint's run, and they cannot be found in "
        f"{printable(undone.path)}. It is another run's log, or rows were changed or deleted. Put "
        "that run's files back"
    )


def _cut_after(log: LogFile, episodes: dict[int, int], undone: Undone) -> Route | None:
    """The route that keeps each slot's rows up to that episode, if those come first."""
    tally, cut = Tally(), None
    leaving: Iterable[bytes] = ()
    for index, (offset, block) in enumerate(log.placed_blocks()):
        slots, which = np.unique(block.table[:, 1], return_inverse=True)
        limits = np.array([episodes.get(slot, 0) for slot in slots.tolist()])
        stays = block.table[:, 2] <= limits[which]
        count = int(stays.sum())
        if not stays[:count].all() or (count and cut is not None):
            return None
        tally = tally.plus(block.table[:count])
        if cut is None and count < len(stays):
            cut = offset + block.size_before(count)
            leaving = _rows_from(log.blocks(index), count, _NEW_LOAD if undone.size() else b"\n")
    return Route(tally, cut, leaving)


def _rows_from(blocks: Iterator[Rows], row: int, first_line_end: bytes) -> Iterator[bytes]:
    yield next(blocks).written_from(row).replace(b"\n", first_line_end, 1)
    for block in blocks:
        yield block.written_from(0)


def _pieces(
    undone: Undone, offset: int, episodes: dict[int, int]
) -> tuple[list[Piece], dict[int, int]]:
    """The rows up to those episodes in the log's order, and the episodes that precede them."""
    loads: list[list[Piece]] = [[]]  # a later one can only have gone further back
    wanted, preceding = episodes, dict(episodes)
    for data in undone.read([(offset, undone.size())]):
        for line in data.splitlines(keepends=True):
            start, offset = offset, offset + len(line)
            if line.endswith(_NEW_LOAD) and loads[-1]:
                wanted = dict(preceding)
                loads.append([])
            try:
                slot, episode = map(int, line.split(b",")[1:3])
            except ValueError:  # the header, or damage that the tally will show if it matters
                continue
            if slot in wanted and episode <= wanted[slot]:
                preceding[slot], pieces = min(preceding[slot], episode - 1), loads[-1]
                if pieces and pieces[-1][1] == start:
                    start, _ = pieces.pop()
                pieces.append((start, offset))
    return [piece for pieces in reversed(loads) for piece in pieces], preceding


def _through(
    undone: Undone, pieces: list[Piece], preceding: dict[int, int], log: LogFile, goal: Tally
) -> Route | None:
    """The route that adds those pieces, if the log then has that tally."""
    if not pieces or not (route := _cut_after(log, preceding, undone)):
        return None
    tally = route.tally
    try:
        for data in undone.read(pieces):
            tally = tally.plus(parse_rows(data.decode()))
    except ValueError:
        return None
    return route._replace(tally=tally, returning=pieces) if tally == goal else None
