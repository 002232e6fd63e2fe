"""Puts a lab in a client of `Local`, where the audit reaches it by remote calls."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium

from stepwire._audit.lab.running import Lab, NotPossible, Setting, Subject
from stepwire._client.saving.global_generators import FUNCTIONS
from stepwire._launcher import Share
from stepwire.launch._trainer_state.importing import ImportHooks

_STDOUT, _STDERR = 1, 2


class Host(gymnasium.Env[Any, Any]):
    """An env in name only, which is never stepped. It owns its process, which has one lab."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, subject: Subject, folder: str) -> None:
        self._subject, self._folder = subject, folder

    def set_up(self, setting: Setting, is_heard: bool) -> None:
        """The process becomes like the first client of any run, whichever it is of ours."""
        os.environ.update(Share(0, 0, 1).environ)
        if not is_heard:  # it would only say again what the first one has said
            warnings.simplefilter("ignore")
            with open(os.devnull, "w") as nothing:
                os.dup2(nothing.fileno(), _STDERR)
        os.dup2(_STDERR, _STDOUT)  # the standard output is the report's
        ImportHooks(dict.fromkeys(FUNCTIONS, partial(_seed, setting.generators_seed))).install()
        self._lab = Lab(self._subject, setting, self._folder)

    def ask(self, method: str, *arguments: Any) -> Any:
        """What the lab returns, or the `NotPossible` that it raises."""
        try:
            return getattr(self._lab, method)(*arguments)
        except NotPossible as error:
            return error


def _seed(seed: int, module: ModuleType, execute: Callable[[], None]) -> None:
    execute()
    getattr(module, FUNCTIONS[module.__name__][2])(seed)
