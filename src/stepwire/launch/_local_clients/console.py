"""The trainer's logging handlers and keyboard, lent to its clients. `remote_console` is their end.

A client waits for each answer, so its record has been handled when its step returns.
"""

import builtins
import contextlib
import json
import logging
import os
import secrets
import sys
import threading
import weakref
from multiprocessing import AuthenticationError, connection
from typing import Any, NamedTuple

log = logging.getLogger("stepwire")

_MOST_KEPT_OPEN = 32  # further connections last for one request, to spare descriptors
_listeners: "weakref.WeakSet[connection.Listener]" = weakref.WeakSet()


class ConsoleAddress(NamedTuple):
    name: str
    key: bytes


def destination(handler: logging.Handler) -> str:
    """Equal for the handlers that one statement makes in two processes."""
    stream = getattr(getattr(handler, "stream", None), "name", "")
    return f"{type(handler).__name__} {getattr(handler, 'baseFilename', stream)}"


class Console:
    """Owns the listener, a thread for each connection, and the turn at the keyboard."""

    def __init__(self) -> None:
        # On Linux the name is abstract, so that it leaves no file and suits any TMPDIR.
        name = f"\0stepwire/{secrets.token_hex(16)}" if sys.platform == "linux" else None
        self._listener = connection.Listener(name, backlog=1024)
        self.address = ConsoleAddress(_text(self._listener.address), secrets.token_bytes(32))
        self._keyboard = threading.Lock()
        self._open: set[Any] = set()
        self._warned: set[str] = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._accept, name="stepwire-console", daemon=True)
        self._thread.start()
        _listeners.add(self._listener)

    def is_taken(self) -> bool:
        return self._keyboard.locked()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                peer = self._listener.accept()
            except OSError:  # no descriptor is free just now
                self._closed.wait(0.1)
                continue
            if self._closed.is_set():
                peer.close()
            else:
                threading.Thread(target=self._serve, args=(peer,), daemon=True).start()

    def _serve(self, peer: Any) -> None:
        ended = contextlib.suppress(OSError, EOFError, AuthenticationError)
        with ended, peer, contextlib.ExitStack() as turn, contextlib.ExitStack() as counted:
            connection.deliver_challenge(peer, self.address.key)
            connection.answer_challenge(peer, self.address.key)
            self._open.add(peer)
            counted.callback(self._open.discard, peer)
            has_turn, stays = False, True
            while stays:
                request, *arguments = json.loads(peer.recv_bytes())
                if request == "take":
                    has_turn = turn.enter_context(self._keyboard)
                elif request == "leave":
                    turn.close()
                    has_turn = False
                answer = self._answer(request, arguments)
                stays = has_turn or len(self._open) <= _MOST_KEPT_OPEN
                peer.send_bytes(json.dumps([answer, stays]).encode())

    def _answer(self, request: str, arguments: list[Any]) -> Any:
        if request == "log":
            return _handle(*arguments)
        if request == "files":
            return [getattr(handler, "baseFilename", "") for handler in all_handlers()]
        if request == "warn" and arguments[0] not in self._warned:
            self._warned.add(arguments[0])
            log.warning("%s", arguments[0])
        return _read_line() if request == "read" else None

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):  # this wakes the thread
            connection.Client(self.address.name).close()
            self._thread.join()
        self._listener.close()


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


def _handle(fields: dict[str, Any], loggers: list[str]) -> list[tuple[str, str]]:
    """Returns the handlers that it has found, each as its logger's name and its destination.

    `loggers` are those that the record passes in the client.
    """
    record, found = logging.makeLogRecord(fields), []
    origin = logging.getLogger(record.name)
    wanted = not origin.disabled and origin.filter(record)
    for name in loggers:
        logger = logging.getLogger(name)
        for handler in list(logger.handlers):
            found.append((name, destination(handler)))
            if wanted and record.levelno >= handler.level:
                handler.handle(record)
        if not logger.propagate:
            break
    return found


def all_handlers() -> list[logging.Handler]:
    return [each for weak in logging._handlerList if (each := weak())]  # type: ignore[attr-defined]


def _read_line() -> str:
    """Empty at the end of the input, or if there is none, as under pytest."""
    try:
        # A notebook has its own `input`. Python's would leave the terminal raw after Ctrl-C.
        is_pythons = getattr(builtins.input, "__self__", None) is builtins
        return sys.stdin.readline() if is_pythons else input() + "\n"
    except Exception:
        return ""


def _let_go_of_listeners() -> None:
    """In a fork, which would keep clients waiting for an answer after the trainer's death."""
    for listener in _listeners:
        listener.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_of_listeners)
