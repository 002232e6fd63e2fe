"""What users are shown when work turns out to take long: a notice, or a progress bar."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator

# For notices that only the passing of time brings about, and that report no fault.
waiting_log = logging.getLogger("stepwire.waiting")

_DELAY = 2.0  # seconds before it is first shown
_IN_A_FILE = 30.0  # seconds between updates, where each stays as a line


@contextlib.contextmanager
def progress_bar(
    title: str, total: int, unit: str = "steps", initial: int = 0
) -> Iterator[Callable[..., None]]:
    """The block gets a function to tell how many are done. It is shown if warnings are."""
    from tqdm import tqdm  # which most runs never need

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # or it would leave a thread behind

    Bar.set_lock(threading.RLock())  # its own is one between processes
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    with Bar(
        desc=title,
        total=total,
        initial=initial,
        unit=f" {unit}",
        delay=_DELAY,
        mininterval=0.2 if on_terminal else _IN_A_FILE,
        disable=not sys.stderr or not waiting_log.isEnabledFor(logging.WARNING),
    ) as bar:

        def reached(done: int, note: str = "") -> None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(done - bar.n)

        yield reached
