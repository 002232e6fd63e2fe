"""What differs between a launcher's clients: templates, and the variables of `environ`.

A function runs in the trainer, once for each client of a run, so a replacement gets the same
values. They are set before the client imports anything, unless it is a fork of the trainer.
"""

import os
import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeAlias

from stepwire._launcher import Share

Environ: TypeAlias = Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None

_NAMES = "index|num_envs|first_slot|address"
# All other braces stay as they are, such as JSON's, and those of a shell's ${index}.
_FIELD = re.compile(rf"\{{(\{{(?:{_NAMES})\}})\}}|(?<!\$)\{{({_NAMES})\}}")


def fill(template: str, share: Share, address: str) -> str:
    """`{index}` and the like become this client's. `{{index}}` becomes `{index}`."""
    fields = {**vars(share), "address": address}
    return _FIELD.sub(lambda found: found[1] or str(fields[found[2]]), template)


def as_text(what: str, value: Any) -> str:
    """An argument or a variable's value, as a process can be given it."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{what} must be text, a path or a number, not {value!r}")
    if "\0" in (text := os.fsdecode(value)):
        raise ValueError(f"{what} holds a null character, which no process can be given")
    return text


class Variables:
    """A launcher's `environ`, checked as early as it can be."""

    def __init__(self, environ: Environ) -> None:
        self._function = environ if callable(environ) else None
        self._templates = {} if environ is None or callable(environ) else _checked(environ)

    def of(self, share: Share, address: str) -> dict[str, str]:
        """Ask once for each client of a run, so that its replacements get the same."""
        if self._function:
            return _checked(self._function(share.index))
        return {name: fill(text, share, address) for name, text in self._templates.items()}


def _checked(variables: object) -> dict[str, str]:
    if not isinstance(variables, Mapping):
        raise TypeError(
            "environ must be a mapping such as {'CUDA_VISIBLE_DEVICES': '{index}'}, or a function "
            f"that returns one for a client's index, but it gave a {type(variables).__name__}"
        )
    for name in variables:
        if not isinstance(name, str) or not re.fullmatch("[^=\0]+", name):
            raise ValueError(f"environ has {name!r}, which cannot be a variable's name")
        if name in Share(0, 0, 0).environ:
            raise ValueError(f"environ cannot hold {name}, which the launcher sets itself")
    return {name: as_text(f"environ[{name!r}]", value) for name, value in variables.items()}
