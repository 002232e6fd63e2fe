"""What a launcher tells a client through its variables, and the client tells its factories."""

import contextlib
import os
from collections.abc import Iterator

from stepwire._links import address


def with_defaults(
    connect: str | None, num_envs: int | None, first_slot: int | None
) -> tuple[str, int | None, int | None]:
    """The same three, with what was left out taken from the launcher's variables.

    They describe a place in one run, so they mean nothing to a client of another address.
    """
    told = os.environ.get("STEPWIRE_CONNECT")
    if not told or connect not in (None, told):
        return address.DEFAULT if connect is None else connect, num_envs, first_slot
    return told, _number("STEPWIRE_NUM_ENVS", num_envs), _number("STEPWIRE_FIRST_SLOT", first_slot)


def _number(variable: str, given: int | None) -> int | None:
    if given is not None or not (text := os.environ.get(variable)):
        return given
    if not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {text!r}")
    return int(text)


@contextlib.contextmanager
def making_slot(first_slot: int | None, offset: int) -> Iterator[None]:
    """While a factory runs, STEPWIRE_SLOT is its env's slot, if the client has chosen its slots."""
    if first_slot is None:
        yield
        return
    os.environ["STEPWIRE_SLOT"] = str(first_slot + offset)
    try:
        yield
    finally:
        with contextlib.suppress(KeyError):  # the factory, or another thread, has removed it
            del os.environ["STEPWIRE_SLOT"]
