"""Makes the loss policy and the record that the server's options ask for."""

import tempfile
from collections.abc import Collection
from contextlib import ExitStack

from stepwire.server._options import Options
from stepwire.server._recovery.journal import EpisodeJournal, Journal, WholeRunJournal
from stepwire.server._recovery.policy import Policy, Raise
from stepwire.server._recovery.record import Record
from stepwire.server._recovery.replay import Replay
from stepwire.server._recovery.truncate import Truncate
from stepwire.server._state import Seat


def choose_policy(options: Options, ended: Collection[int], files: ExitStack) -> Policy:
    """`ended` is always the slots that await a reset. `files` is closed with the run."""

    def new_journal(seat: Seat) -> Journal:
        if options.replay_from == "start":
            # With a buffer, a full disk would show only later, in a replay or at the close.
            file = files.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            return WholeRunJournal(seat.slots, file)
        return EpisodeJournal(seat.slots, options.max_replay_bytes, options.records_steps)

    record = Record(new_journal, options.read_only_calls)
    if options.on_client_lost == "replay":
        return Replay(record)
    if options.on_client_lost == "truncate":
        return Truncate(record, ended)
    return Raise(record if options.checkpoints else None)
