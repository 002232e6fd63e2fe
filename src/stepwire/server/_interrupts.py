"""Holds Ctrl-C back while the state of a run changes, so that the run can go on afterwards."""

import functools
import inspect
import signal
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar, cast

from stepwire.server._state import Core

Method = TypeVar("Method", bound=Callable[..., Any])

# The signal module's own two functions try to make an enum of each handler, which takes several
# times as long as the system call.
_raw = import_module("_signal")
_SIGINT = int(signal.SIGINT)
_get_handler = functools.partial(_raw.getsignal, _SIGINT)
_set_handler = functools.partial(_raw.signal, _SIGINT)


class Interrupts:
    """It stands in for the program's SIGINT handler while one of the bridge's methods runs.

    That handler is run later: between two waits for clients, or as the method returns. At both
    moments the run's state is whole, so the handler may raise.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self._handler: Any = signal.default_int_handler  # the program's
        self.moves_envs = True  # whether the method does
        self.held = False  # a signal has come, and the program has yet to hear of it
        self.raised_in_wait = False  # true while that exception is leaving the method
        self.abandoned = False  # the trainer will never see where the envs have moved to

    def abandon(self) -> None:
        self.abandoned, self._core.is_clear = True, False

    def hold(self, moves_envs: bool = True) -> bool:
        """Returns whether this began a hold, which the caller must then release."""
        if _get_handler() is not self._handler:
            if (handler := _get_handler()) is self or not callable(handler):
                return False
            self._handler = handler
        try:
            _set_handler(self)
        except ValueError:  # this is not the main thread, so no handler runs in it
            return False
        self.moves_envs = moves_envs
        return True

    def release(self) -> None:
        """Put the program's handler back, and run it if a signal has come."""
        self.raised_in_wait = False
        try:
            if _get_handler() is self:
                _set_handler(self._handler)
            if self.held:
                self._pass_on()
        except BaseException:
            if self.moves_envs:
                self.abandon()
            raise

    def _pass_on(self) -> None:
        self.held, moves_envs = False, self.moves_envs
        try:
            self._handler(_SIGINT, inspect.currentframe())
        finally:  # it may have used the bridge
            self.moves_envs = moves_envs

    def let_through(self) -> None:
        """Between two waits, once a signal is held."""
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            self.release()
        except BaseException:
            self.raised_in_wait = True
            raise
        self.hold(self.moves_envs)

    def __call__(self, number: int, frame: object) -> None:
        if not self.held:
            self.held = True
            return
        # A second one waits for nothing, so the state that it leaves behind is unknown.
        try:
            self.release()
            signal.raise_signal(number)
        except BaseException:
            self._core.end("Ctrl-C came twice, before the bridge had reached a safe point")
            raise
        self.hold(self.moves_envs)


def interruptible_step(method: Method) -> Method:
    """For a method that moves the envs or hands over their results, of a class with a `server`.

    Ctrl-C then comes only while it waits for clients, or as it returns. If Ctrl-C ends it, the
    envs must be reset before they step again.
    """
    return _holding(method, True)


def interruptible_call(method: Method) -> Method:
    """For a method after whose interruption the trainer's observations still hold."""
    return _holding(method, False)


def _holding(method: Method, moves_envs: bool) -> Method:
    @functools.wraps(method)
    def holding(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        interrupts = getattr(self, "server", self)._interrupts
        if not interrupts.hold(moves_envs):
            return method(self, *args, **kwargs)
        try:
            return method(self, *args, **kwargs)
        finally:
            interrupts.release()  # last of all, since Ctrl-C is no longer noted after it

    return cast(Method, holding)
