"""Makes the loss policy and the record that the server's options ask for."""

from collections.abc import Collection
from contextlib import ExitStack

from stepwire._options import Options
from stepwire._progress import progress_bar
from stepwire.server._recovery.policy import Policy, Raise
from stepwire.server._recovery.record import Record
from stepwire.server._recovery.replay import Replay
from stepwire.server._recovery.restoring import Restorer
from stepwire.server._recovery.truncate import Truncate
from stepwire.server._state import Phase, Recovery, Seat
from stepwire.server._stepping.recorder import Recorder


class _RecordedTruncate(Truncate):
    """The trainer's requests are not what a replacement's envs get, so it records what they do."""

    def __init__(self, restorer: Restorer, ended: Collection[int], recorder: Recorder) -> None:
        super().__init__(restorer, ended)
        self._recorder = recorder

    def recover(self, seat: Seat) -> Recovery:
        return self._recorder.following(seat, super().recover(seat), lost=True)

    def divert(self, seat: Seat) -> Recovery | None:
        diverted = super().divert(seat)
        if diverted is None or seat.phase is Phase.RECOVERING:  # which is being followed already
            return diverted
        return self._recorder.following(seat, diverted)


def choose_policy(
    options: Options, ended: Collection[int], files: ExitStack, recorder: Recorder | None = None
) -> Policy:
    """`ended` is always the slots that await a reset. `files` is closed with the run."""
    if options["on_client_lost"] == "raise" and not options["checkpoints"]:
        return Raise()
    replay_from = options["replay_from"] if options["records_steps"] else None
    limits = options["max_replay_bytes"], options["max_history_bytes"]
    record = Record(replay_from, *limits, options["read_only_calls"])
    files.callback(record.close)
    restorer = Restorer(record, options["launcher"] is not None, progress_bar)
    if options["on_client_lost"] == "truncate":
        return (
            _RecordedTruncate(restorer, ended, recorder) if recorder else Truncate(restorer, ended)
        )
    return (Replay if options["on_client_lost"] == "replay" else Raise)(restorer)
