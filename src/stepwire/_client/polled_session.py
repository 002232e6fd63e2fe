"""A session for a caller that cannot wait."""

import time
from typing import Any

from stepwire._client.join_policy import JoinPolicy
from stepwire._client.serving import worker
from stepwire._client.serving.envs import Envs
from stepwire._client.session import Session
from stepwire._client.table_view import TableView
from stepwire._client.trainer_connection import TrainerConnection
from stepwire._links.poller import TICK, BackgroundPoller
from stepwire._wire import messages as m

# Long enough for the background thread to serve a link, which it does without blocking.
_MOMENT = 0.01


class PolledSession(Session):
    """It owns the background thread, which does all that may block: dialling and the handshake.

    Requests and replies pass through the caller's thread, as they do in any session.
    """

    def __init__(
        self, envs: Envs, connection: TrainerConnection, policy: JoinPolicy, pause: float = 0
    ) -> None:
        """It first dials after `pause` seconds."""
        super().__init__(envs, connection, policy)
        self._next_attempt = time.monotonic() + pause
        self._reply_is_new = False
        self._taken_at = self._deadline = 0.0
        interval = min(TICK, self._wait_period)
        self._background = BackgroundPoller(self._lock, self._serve_in_background, interval)

    def _tend_the_link(self) -> None:
        """Also send a reply that came while this thread held the lock."""
        super()._tend_the_link()
        self._send_new_reply()

    def _connect_in_background(self) -> None:
        if time.monotonic() >= self._next_attempt and not self._try_once():
            self._next_attempt = time.monotonic() + self._pause_after_failing()

    def _wait(self, spin: bool, table: TableView | None) -> None:
        connection, left = self._connection, max(0.0, self._deadline - time.monotonic())
        if left:
            self._waiter.wait(left, spin and left > _MOMENT, table.watched if table else None)
            return
        while not connection.inbox and connection.link and connection.poller.poll(0):
            pass  # a large message comes in pieces

    def take(self, seconds: float) -> Any:
        """The next request or a stop, or None, at the latest after `seconds`.

        A request must be answered before another is taken.
        """
        connection = self._connection
        connection.check_not_in_a_fork()
        self._deadline = time.monotonic() + min(seconds, self._wait_period)
        if not self._lock.acquire(timeout=min(seconds, _MOMENT)):
            return None
        try:
            self._send_new_reply()
            request, link = self._next_request(once=True), connection.link
            self._taken_at = time.perf_counter()
        finally:
            self._lock.release()
        if request is None and link is None:
            time.sleep(min(seconds, _MOMENT))  # without the lock, which dialling needs
        return request

    def answer(self, request: m.Request) -> None:
        """Run it on the envs and send the reply. If the link is down, a later `take` sends it."""
        self._connection.check_not_in_a_fork()
        spent = time.perf_counter() - self._taken_at
        self._reply = worker.run(self._envs, request, self._memory, self._limit, self._sheet, spent)
        self._reply_is_new = True
        if self._lock.acquire(timeout=_MOMENT):
            try:
                self._send_new_reply()
            finally:
                self._lock.release()

    def _send_new_reply(self) -> None:
        """After this, the server may have it. So it goes out again only if it is asked for."""
        if self._reply_is_new:
            self._reply_is_new = False
            self._send_reply()

    def close(self, leaving: str | None = None) -> None:
        self._background.stop()
        self._hang_up(leaving)
