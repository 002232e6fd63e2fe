"""The order of a vector env's `_async` and `_wait` methods, and Gymnasium's errors about it."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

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


class AsyncCalls:
    """It owns the one step, reset or call that has been started and not yet waited for."""

    def __init__(self, server: BridgeServer) -> None:
        self._server = server
        self._kind = ""  # "step", "reset" or "call"
        self._receive: Receive | None = None
        self._is_sent = False
        self._is_closed = False

    def _pending(self) -> str:
        if self._is_closed:
            raise ClosedEnvironmentError("The bridge is closed: the run is over.")
        if self._kind and self._is_sent and self._server.abandoned:  # by Ctrl-C
            self._kind, self._receive = "", None
        return self._kind

    def check_idle(self, method: str) -> None:
        if (self._kind or self._is_closed) and (kind := self._pending()):
            raise AlreadyPendingCallError(
                f"Calling `{method}` while waiting for a pending call to `{kind}` to complete. "
                f"Receive it first, with `{kind}_wait`.",
                kind,
            )

    def start(self, kind: str, send: Callable[..., Receive], *arguments: Any) -> None:
        """If the envs are still busy with something else, sending is left to `wait`.

        That way, no `_async` method blocks, and the timeout of `wait` covers both.
        """
        if self._server.busy:
            kept = deepcopy(arguments)
            self._kind, self._receive, self._is_sent = kind, lambda: send(*kept)(), False
        else:
            self.started(kind, send(*arguments))

    def started(self, kind: str, receive: Receive) -> None:
        self._kind, self._receive, self._is_sent = kind, receive, True

    def wait(self, kind: str, timeout: float | None) -> Any:
        """Whatever comes of it, nothing is pending afterwards, as on `AsyncVectorEnv`."""
        receive = self._receive
        if self._pending() != kind or receive is None:
            raise NoAsyncCallError(
                f"Calling `{kind}_wait` without any prior call to `{kind}_async`. Send one first.",
                kind,
            )
        if timeout is not None:
            check_number("timeout", max(timeout, 0), 0)
        self._kind, self._receive = "", None
        if timeout is None:
            return receive()
        try:
            with self._server.time_limit(timeout):
                return receive()
        except WaitTimeout:
            if kind != "call":
                self._server.abandon()
            raise

    def close(self, timeout: float | None, at_once: bool) -> None:
        try:
            if timeout is not None and not at_once and not self._is_closed and self._pending():
                self.wait(self._kind, timeout)
        except WaitTimeout:
            at_once = True
        finally:
            self._is_closed = True
            self._server.close(terminate=at_once)
