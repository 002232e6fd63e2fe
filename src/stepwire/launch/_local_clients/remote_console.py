"""A client's end of `console`: its log records go to the trainer, and its input comes from it.

A record keeps its level, its place in the code, its process id and its traceback. In `extra`,
numpy's values arrive as numbers and lists, and other objects as their `repr`. Input comes in whole
lines, so a debugger's prompt has no history and no completion.
"""

import contextlib
import functools
import io
import json
import logging
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing import connection
from types import ModuleType
from typing import Any

import numpy as np

from stepwire.launch._local_clients.console import ConsoleAddress, all_handlers, destination
from stepwire.launch._trainer_state.importing import ImportHooks


class RemoteConsole:
    """Owns a connection for each thread that has used it, and knows who has the keyboard."""

    def __init__(self, address: ConsoleAddress) -> None:
        self._address = address
        self._own = threading.local()
        self._inherited: list[logging.Handler] = []

    def install(self) -> None:
        # A fork's copies of the trainer's handlers are passed over, since the originals get it all.
        self._inherited = all_handlers()
        self._spare_the_trainers_files()
        # Not a handler of our own, beside which an env's `basicConfig` would do nothing.
        logging.Logger.callHandlers = lambda logger, record: self._log(logger, record)  # type: ignore[method-assign,assignment]
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_Keyboard(self._read_line)), "utf-8")
        ImportHooks({"pdb": self._take_turns}).install()

    def warn_once(self, text: str) -> None:
        """For the whole run, however many clients say it."""
        self._ask("warn", text)

    def _ask(self, *request: Any) -> Any:
        """None if the trainer has gone."""
        # It is put back only after a whole exchange, and is not shared with an env's fork.
        peer = vars(self._own).pop(str(os.getpid()), None)
        message = json.dumps(request, default=_plain, skipkeys=True).encode()
        with contextlib.suppress(OSError, EOFError):
            peer = peer or connection.Client(self._address.name, authkey=self._address.key)
            peer.send_bytes(message)
            answer, stays = json.loads(peer.recv_bytes())
            setattr(self._own, str(os.getpid()), peer if stays else None)
            return answer
        return None

    def _log(self, logger: Any, record: logging.LogRecord) -> None:
        """A handler that the trainer has too is left out here, or it would be written twice."""
        if record.name == "stepwire" and record.levelno < logging.WARNING:
            return  # the server logs for itself that a client has joined, and the like
        chain = []
        found: list[list[str]] = []
        while logger:
            chain.append(logger)
            logger = logger.propagate and logger.parent
        try:
            found = self._ask("log", _fields(record), [each.name for each in chain]) or []
        except Exception:  # such as arguments that do not fit the message
            logging.Handler().handleError(record)
        own = [(each.name, h) for each in chain for h in each.handlers if h not in self._inherited]
        handlers = [handler for name, handler in own if [name, destination(handler)] not in found]
        for handler in handlers if own or found else filter(None, [logging.lastResort]):
            if record.levelno >= handler.level:
                handler.handle(record)

    def _spare_the_trainers_files(self) -> None:
        """A module that opens its log with the mode "w" would empty the trainer's log."""
        open_file = logging.FileHandler._open

        def open_sparing(handler: logging.FileHandler) -> Any:
            if handler.baseFilename in (self._ask("files") or ()):
                handler.mode = handler.mode.replace("w", "a")
            return open_file(handler)

        logging.FileHandler._open = open_sparing  # type: ignore[method-assign,assignment]

    def _take_keyboard(self, take: bool) -> bool:
        """Returns whether that has changed anything."""
        if changes := take != getattr(self._own, "has_keyboard", False):
            self._own.has_keyboard = take
            self._ask("take" if take else "leave")
        return changes

    def _read_line(self) -> str:
        taken = self._take_keyboard(True)
        try:
            return self._ask("read") or ""
        finally:
            if taken:
                self._take_keyboard(False)

    def _take_turns(self, pdb: ModuleType, execute: Callable[[], None]) -> None:
        """A debugger keeps the keyboard from its first prompt until it is told to go on."""

        def wrap(name: str, take: bool) -> None:
            method = getattr(pdb.Pdb, name)

            @functools.wraps(method)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                self._take_keyboard(take)
                return method(*args, **kwargs)

            setattr(pdb.Pdb, name, wrapper)

        execute()
        for name, take in (("interaction", True), ("set_continue", False), ("set_quit", False)):
            wrap(name, take)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else repr(value)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return fields


class _Keyboard(io.RawIOBase):
    """Reads the trainer's standard input, a line at a time."""

    def __init__(self, read_line: Callable[[], str]) -> None:
        self._read_line, self._rest = read_line, b""

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0  # which is empty, for the programs that an env starts

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or self._read_line().encode(errors="replace")
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
