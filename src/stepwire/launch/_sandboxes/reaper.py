"""Kills the sandboxes of a run that are left at its end, even if the trainer itself was killed."""

import json
import logging
import secrets
import subprocess
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from stepwire._errors import BridgeError
from stepwire._processes.command_lines import command
from stepwire._processes.lookup import outlive
from stepwire._wording import printable

log = logging.getLogger("stepwire")

_KEY = "stepwire-run"
# Away from the trainer's terminal, so that neither Ctrl-C nor closing that reaches it.
_APART: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    _APART = {"creationflags": subprocess.CREATE_NO_WINDOW}


def is_gone(error: Exception) -> bool:
    return getattr(error, "status_code", None) == 404


class Reaper:
    """Finds sandboxes by `label`, since one can be made whose id never reaches the trainer."""

    def __init__(self, connection: Any) -> None:
        self.label = {_KEY: secrets.token_hex(8)}
        self._connection = connection.model_copy(update={"request_timeout": timedelta(seconds=15)})
        fields = self._connection.model_dump(
            mode="json", include={"api_key", "domain", "protocol", "headers", "request_timeout"}
        )
        try:
            self._process = subprocess.Popen(
                command("_sandboxes.reaper"), stdin=subprocess.PIPE, **_APART
            )
            assert self._process.stdin
            with self._process.stdin as pipe:
                pipe.write(json.dumps([fields, self.label]).encode() + b"\n")
        except OSError as error:
            raise BridgeError(f"Cannot start a process to clean up sandboxes: {error}.") from None

    def finish(self, all_done: bool, any_made: bool) -> None:
        """Unless all is done, the process stays, and tries again when the trainer has ended."""
        trouble = _sweep(self._connection, self.label)
        if trouble and any_made:  # a server that never answered has been complained of already
            log.warning("%s", trouble)
        elif all_done:
            self._process.kill()
            self._process.wait()


def _sweep(connection: Any, label: dict[str, str]) -> str:
    """Returns what went wrong, if anything did."""
    from opensandbox import SandboxManagerSync
    from opensandbox.exceptions import SandboxException

    troubles = []
    with SandboxManagerSync.create(connection) as manager:
        try:
            ours = labelled(manager, label)
            left = [each.id for each in ours if each.status.state not in ("Stopping", "Terminated")]
        except SandboxException as error:
            left, troubles = [], [error]
        for sandbox in left:
            try:
                manager.kill_sandbox(sandbox)
            except SandboxException as error:
                if not is_gone(error):
                    troubles.append(error)
    if not troubles:
        return ""
    return (
        f"Sandboxes with the metadata {_KEY}={label[_KEY]} may be left until they expire: "
        f"{printable(troubles[0])}"
    )


def labelled(manager: Any, label: Mapping[str, str]) -> list[Any]:
    """What the server knows of each sandbox that has this metadata."""
    from opensandbox.models.sandboxes import SandboxFilter

    found, number = [], 1
    while True:
        page = manager.list_sandbox_infos(SandboxFilter(metadata=dict(label), page=number))
        for each in page.sandbox_infos:
            # Not left to the server's filter alone: the others are somebody else's.
            if label.items() <= (each.metadata or {}).items():
                found.append(each)
        if not page.pagination.has_next_page:
            return found
        number += 1


def main(parent: int) -> str | None:
    fields, label = json.loads(sys.stdin.readline())
    outlive(parent)
    from opensandbox.config import ConnectionConfigSync

    return _sweep(ConnectionConfigSync(**fields, disable_metrics=True), label) or None
