"""The client's side: an env whose actions are shell commands."""

import contextlib
import os
import shutil
import sys
import tempfile
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from stepwire._errors import BridgeError
from stepwire._numbers import check_number
from stepwire.sandbox._shell import run_shell

NOT_RUN, TIMED_OUT = 126, 124  # as timeout(1) has them

# The bridge carries any text whatever the space says, so the env's own limits are what hold.
_TEXT = spaces.Text(1 << 30, min_length=0)


class CommandEnv(gymnasium.Env[dict[str, Any], dict[str, Any]]):
    """Runs each action in bash, with this process's rights. It isolates nothing.

    It has no Gymnasium id on purpose: a client serves it only when its user names this class.
    Without a `workdir`, each episode has a temporary folder of its own.

    A command that a signal ended has the exit code 128 plus the signal's number. Invalid UTF-8 in
    its output becomes U+FFFD. What it has started is killed when it exits, when its time runs out,
    or when the client dies: on Linux even daemons, and elsewhere only its process group.
    """

    action_space = spaces.Dict(
        {"command": _TEXT, "timeout": spaces.Box(0, np.inf, (), np.float64), "workdir": _TEXT}
    )
    observation_space = spaces.Dict(
        {"exit_code": spaces.Discrete(256), "stderr": _TEXT, "stdout": _TEXT}
    )

    def __init__(
        self,
        workdir: str | os.PathLike[str] | None = None,
        max_seconds: float = 300,
        max_output_bytes: int = 4 << 20,
    ) -> None:
        check_number("max_seconds", max_seconds, 0.001, 7 * 24 * 3600)
        check_number("max_output_bytes", max_output_bytes, 1024, 1 << 30, whole=True)
        if sys.platform == "win32" or not shutil.which("bash"):
            raise BridgeError("CommandEnv needs a POSIX system with bash on its PATH.")
        self._max_seconds, self._max_output = max_seconds, max_output_bytes
        self._workdir = os.path.abspath(workdir) if workdir else None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        if self._workdir:
            os.makedirs(self._workdir, exist_ok=True)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.close()
        return _result(0), {}

    def step(
        self, action: dict[str, Any]
    ) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        try:
            result = self._run(action["command"], float(action["timeout"]), action["workdir"])
        except (OSError, ValueError) as error:  # the model's mistake, which it can mend
            result = _result(NOT_RUN, "", f"The command was not run: {error}.\n")
        return result, 0.0, False, False, {}

    def _run(self, command: str, timeout: float, workdir: str) -> dict[str, Any]:
        script = command.encode()
        # An agent's editor reads a file with `cat` and writes it back in a command. With commands
        # well short of the output's limit, it cannot write back a file that was cut.
        if len(script) > (most := self._max_output // 2):
            raise ValueError(f"it has {len(script)} bytes, and the limit is {most}")
        if b"\0" in script:
            raise ValueError("it holds a NUL character")
        seconds = min(self._max_seconds, timeout)
        folder = os.path.join(self._folder(), workdir)
        code, stdout, stderr = run_shell(script, folder, seconds, self._max_output)
        if code is None:
            gap = "\n" if stderr and not stderr.endswith("\n") else ""
            code, stderr = TIMED_OUT, f"{stderr}{gap}The command was ended after {seconds:g} s.\n"
        return _result(code, stdout, stderr)

    def _folder(self) -> str:
        folder = self._workdir
        if folder is None:
            self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="stepwire-")
            folder = self._scratch.name
        os.makedirs(folder, 0o700, exist_ok=True)  # a command may have removed it
        return folder

    def close(self) -> None:
        scratch, self._scratch = self._scratch, None
        if scratch:
            with contextlib.suppress(OSError):
                scratch.cleanup()


def _result(exit_code: int, stdout: str = "", stderr: str = "") -> dict[str, Any]:
    return {"exit_code": np.int64(exit_code), "stderr": stderr, "stdout": stdout}
