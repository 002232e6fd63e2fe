"""A proxy for any link, which cuts connections at seeded points or falls silent."""

import contextlib
import os
import random
import select
import socket
import struct
import sys
import threading
from collections import Counter
from dataclasses import replace

from stepwire._links.address import Address
from tests.helpers.support import address

if sys.platform == "linux":
    from stepwire._links import shm

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def dial(text):
    """A bare socket, connected to any kind of address."""
    where = Address.parse(text)
    if where.scheme != "shm":
        return socket.create_connection((where.host, where.port))
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(shm._name(where))
        return sock.dup()


class Proxy:
    """While `cuts_left`, each connection is cut after a random count of bytes below `within`.

    A cut swallows what was in flight, and is a close, a reset, or one that only the client sees.
    On shm:// all steps pass through it, unless it lets clients have `tables`.
    """

    def __init__(self, target, seed=0, within=3000, tables=False):
        self._hides_tables = not tables
        self.cuts_left, self.cuts = 0, Counter()
        self.silent = False
        self.change = lambda data: data  # of what goes to the server
        self._random, self._within = random.Random(seed), within
        self.aim(target)
        self._sockets, self._threads, self._lock = [], [], threading.Lock()
        if self._target.scheme == "shm":
            self.address = address("shm")
            name = shm._name(Address.parse(self.address))
            self._listener = socket.create_server(name, family=socket.AF_UNIX)
        else:
            self._listener = socket.create_server(("127.0.0.1", 0))
            self.address = str(replace(self._target, port=self._listener.getsockname()[1]))
        self._start(self._accept)

    def _start(self, *work):
        self._threads.append(threading.Thread(target=work[0], args=work[1:], daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                self._sockets.append(client)
                self._start(self._serve, client, random.Random(self._random.random()))

    def _dial(self, client):
        server = dial(str(self._target))
        if self._target.scheme != "shm":
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return server
        first, (memory,), *_ = socket.recv_fds(server, 1, 1)
        socket.send_fds(client, [first], [memory])
        os.close(memory)
        return server

    def _serve(self, client, chance):
        with client, contextlib.suppress(OSError, ValueError):
            server = self._dial(client)
            self._sockets.append(server)
            manner = "close"
            try:
                manner = self._pump(client, server, chance)
            finally:
                for each in (client, server) if manner == "reset" else ():
                    each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                if manner != "half-open":
                    server.close()

    def _pump(self, client, server, chance):
        doomed, left = chance.choice([client, server]), chance.randrange(self._within)
        while True:
            for source in select.select([client, server], [], [])[0]:
                sink, data = server if source is client else client, self._receive(source, client)
                if not data:
                    return "half-open" if self.silent else "close"
                if self.silent:
                    continue
                if source is doomed and self.cuts_left:
                    if left < len(data) and self._take_cut():
                        kept = chance.choice([0, left, left, len(data)])
                        where = "within" if 0 < kept < len(data) else "between"
                        self.cuts["up" if source is client else "down", where] += 1
                        sink.sendall(data[:kept])
                        return chance.choice(["close", "reset", "half-open"])
                    left -= len(data)
                sink.sendall(self.change(data) if source is client else data)

    def _receive(self, source, client):
        if self._target.scheme != "shm":
            return source.recv(1 << 16)
        data, files, *_ = socket.recv_fds(source, 1 << 16, 3)
        if files:
            socket.send_fds(client, [data[:1]], files)
            data = data[1:]
            for fd in files:
                os.close(fd)
        return data.replace(b"\xa5table", b"\xa5other") if self._hides_tables else data

    def _take_cut(self):
        with self._lock:
            left, self.cuts_left = self.cuts_left, max(0, self.cuts_left - 1)
            return left > 0

    def aim(self, target):
        self._target = Address.parse(target)

    def hang_up(self):
        for each in list(self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        try:
            self._listener.shutdown(socket.SHUT_RDWR)
        except OSError:  # outside Linux, only closing it ends the wait in `accept`
            self._listener.close()
        self._threads[0].join()
        self.hang_up()
        for thread in self._threads:
            thread.join(10)
        for each in [self._listener, *self._sockets]:
            each.close()
