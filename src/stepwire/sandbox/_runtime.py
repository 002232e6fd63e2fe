"""The trainer's side: the runtime that grpo-in-sandbox's `Agent.run` takes."""

import os
from typing import TYPE_CHECKING

from stepwire._errors import Unsupported
from stepwire._numbers import check_number
from stepwire._opening import closed_on_failure
from stepwire._options import AdapterOptions
from stepwire.gym import BridgeEnv
from stepwire.sandbox._env import NOT_RUN, CommandEnv
from stepwire.server import BridgeServer

if TYPE_CHECKING:
    from typing_extensions import Unpack


class BridgeRuntime:
    """Runs commands in a client's `CommandEnv`. Takes a `BridgeServer` of one slot, or its options.

    Exit codes are in grpo-in-sandbox's form: "0", or "Error: Exit code N".
    """

    def __init__(
        self, server: BridgeServer | None = None, **options: "Unpack[AdapterOptions]"
    ) -> None:
        if (server.num_envs if server else options.get("num_envs", 1)) != 1:
            raise ValueError("A BridgeRuntime has one slot. Make one runtime for each agent.")
        self._env = env = BridgeEnv(server, **options)
        self.server = env.server
        with closed_on_failure(self.server, server):
            spaces = env.action_space, env.observation_space
            if spaces != (CommandEnv.action_space, CommandEnv.observation_space):
                raise Unsupported(
                    "The client's env runs no commands. Name stepwire.sandbox:CommandEnv to it."
                )
            self.reset()

    def __enter__(self) -> "BridgeRuntime":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def reset(self) -> None:
        """Begin the next task: in an empty folder, unless the client was given a `workdir`."""
        self._env.reset()

    def run(self, code: str, timeout: float = 120, workdir: str | None = None) -> tuple[str, str]:
        """Standard output followed by standard error, and the exit code."""
        stdout, stderr, exit_code = self.demux_run(code, timeout, workdir)
        return stdout + stderr, exit_code

    def demux_run(
        self, code: str, timeout: float = 120, workdir: str | None = None
    ) -> tuple[str, str, str]:
        """Standard output, standard error and the exit code."""
        check_number("timeout", timeout, 0)
        # `Agent` passes on whatever JSON the model wrote, and an exception would end its run.
        if not isinstance(code, str):
            return "", f"A command must be a string, not {type(code).__name__}.", _status(NOT_RUN)
        action = {"command": code, "timeout": float(timeout), "workdir": os.fspath(workdir or "")}
        result, *_, info = self._env.step(action)
        if info.get("client_lost"):  # `result` is then the previous command's
            self.reset()
            return "", "The shell was lost, maybe with its files. This is a new one.", _status(-1)
        return result["stdout"], result["stderr"], _status(int(result["exit_code"]))

    def close(self) -> None:
        self._env.close()


def _status(code: int) -> str:
    return f"Error: Exit code {code}" if code else "0"
