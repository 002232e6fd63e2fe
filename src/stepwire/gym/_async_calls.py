"""The order of a vector env's `_async` and `_wait` methods, and Gymnasium's errors about it."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

from gymnasium import error

from stepwire._errors import BridgeError
from stepwire._numbers import check_number
from stepwire.server import BridgeServer, WaitTimeout

Receive = Callable[[], Any]


class AlreadyPendingCallError(error.AlreadyPendingCallError, BridgeError):
    """A step, reset or call was started before the last one had been waited for."""


class NoAsyncCallError(error.NoAsyncCallError, BridgeError):
    """A `_wait` method was called without its `_async` one."""


class ClosedEnvironmentError(error.ClosedEnvironmentError, BridgeError):
    """The vector env was used after `close`."""


class _Pending(NamedTuple):
    kind: str  # "step", "reset" or "call"
    receive: Receive | None = None  # by default the server's `recv`
    is_sent: bool = True


STEP_SENT, _CLOSED = _Pending("step"), _Pending("")


class AsyncCalls:
    """A part of the vector env. It owns the step, reset or call that has yet to be waited for."""

    server: BridgeServer
    _pending: _Pending | None = None

    def _still_pending(self) -> _Pending | None:
        if self._pending is _CLOSED:
            raise ClosedEnvironmentError("The bridge is closed: the run is over.")
        if self._pending and self._pending.is_sent and self.server.abandoned:  # by Ctrl-C
            self._pending = None
        return self._pending

    def _check_idle(self, method: str) -> None:
        if pending := self._still_pending():
            raise AlreadyPendingCallError(
                f"Calling `{method}` while waiting for a pending call to `{pending.kind}` to "
                f"complete. Receive it first, with `{pending.kind}_wait`.",
                pending.kind,
            )

    def _start(self, kind: str, send: Callable[..., Receive], *arguments: Any) -> None:
        """If the envs are still busy with something else, sending is left to `_wait`.

        That way, no `_async` method blocks, and the timeout of `_wait` covers both.
        """
        if self.server.busy:
            kept = deepcopy(arguments)
            self._pending = _Pending(kind, lambda: send(*kept)(), is_sent=False)
        else:
            self._pending = _Pending(kind, send(*arguments))

    def _wait(self, kind: str, timeout: float | None) -> Any:
        """Whatever comes of it, nothing is pending afterwards, as on `AsyncVectorEnv`."""
        pending = self._still_pending()
        if pending is None or pending.kind != kind:
            raise NoAsyncCallError(
                f"Calling `{kind}_wait` without any prior call to `{kind}_async`. Send one first.",
                kind,
            )
        if timeout is not None:
            check_number("timeout", max(timeout, 0), 0)
        self._pending, receive = None, pending.receive or self.server.recv
        if timeout is None:
            return receive()
        try:
            with self.server.time_limit(timeout):
                return receive()
        except WaitTimeout:
            if kind != "call":
                self.server.abandon()
            raise

    def _close(self, timeout: float | None, at_once: bool) -> None:
        try:
            may_wait = timeout is not None and not at_once and self._pending is not _CLOSED
            if may_wait and (pending := self._still_pending()):
                self._wait(pending.kind, timeout)
        except WaitTimeout:
            at_once = True
        finally:
            self._pending = _CLOSED
            self.server.close(terminate=at_once)
