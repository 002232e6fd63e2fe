"""Pieces of messages: a peer's text made safe to show, and the names of slots."""

from collections.abc import Sequence


def printable(text: object, limit: int = 500, *, lines: bool = False) -> str:
    """A peer's text, cut to `limit` characters and with control characters escaped."""
    whole = str(text)
    if len(whole) > limit:
        whole = f"{whole[: limit // 2]} [...] {whole[-(limit // 2) :]}"
    return "".join(c if c.isprintable() or (lines and c == "\n") else ascii(c)[1:-1] for c in whole)


def last_lines(output: str, count: int) -> str:
    """The end of what a program printed, made safe for a terminal."""
    return "\n".join(
        printable(line.expandtabs(), 300) for line in output.rstrip().splitlines()[-count:]
    )


def name_slots(slots: Sequence[int]) -> str:
    """'slot 3', 'slots 0-7' or 'slots 1, 4'."""
    if len(slots) == 1:
        return f"slot {slots[0]}"
    if slots and list(slots) == list(range(slots[0], slots[-1] + 1)):
        return f"slots {slots[0]}-{slots[-1]}"
    return "slots " + ", ".join(map(str, slots))
