"""One client's part in one run: join, serve each request exactly once, and resume."""

import logging
import os
import socket
import threading
import time
from typing import Any

import msgspec

from stepwire import _compat
from stepwire._client.join_policy import JoinPolicy, ServerGone
from stepwire._client.serving import worker
from stepwire._client.serving.envs import Envs
from stepwire._client.serving.replies import IN_THE_TABLE
from stepwire._client.serving.sheets import Sheet
from stepwire._client.table_view import TableView
from stepwire._client.trainer_connection import TrainerConnection
from stepwire._errors import BridgeError, ProtocolError
from stepwire._links.poller import BackgroundPoller
from stepwire._links.waiting import Waiter
from stepwire._processes import lookup
from stepwire._wire import auth, values
from stepwire._wire import messages as m
from stepwire._wire.features import Feature
from stepwire._wire.frames import RequestFrames
from stepwire._wording import printable

log = logging.getLogger("stepwire")

_FEATURES = {
    Feature.SEED,
    Feature.CALL,
    Feature.RESUME,
    Feature.DIGEST,
    Feature.ANY_DTYPE,
    Feature.COLUMNS,
    Feature.TABLE,
    Feature.LZ4,
}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5


def introduction(envs: Envs, first_slot: int | None, trusted: bool = False) -> m.Join:
    notices: list[str] = []
    codec = values.Codec(8, trusted, notices.append)

    def raw(value: Any) -> msgspec.Raw:
        return msgspec.Raw(m.to_msgpack(value))

    try:
        layouts = envs.observations, envs.actions
        described = [
            raw(codec.describe_space(layout.space, values.ANY_DEPTH)) for layout in layouts
        ]
        agents = envs.agents.declare(codec) if envs.agents else m.NO_AGENTS
    except TypeError as error:
        raise BridgeError(f"The env cannot be served: {error}.") from None
    return m.Join(
        id=auth.nonce(),
        num_envs=envs.size,
        observation_space=described[0],
        action_space=described[1],
        features=sorted(_FEATURES | envs.features),
        first_slot=first_slot,
        name=socket.gethostname(),
        machine=lookup.machine(),
        pid=os.getpid(),
        runs_on=_compat.runs_on(),
        render_mode=envs.render_mode and str(envs.render_mode),
        metadata=raw(codec.pack_info(envs.metadata, lambda key: None)),
        notices_of_loss=list(envs.notices_of_loss),
        agents=agents,
        varied=list(envs.varied),
        notices=list(dict.fromkeys(notices)),
        used=envs.used,
        remade=envs.remade,
    )


class Session:
    """It owns the number of the last request that was run, its reply, and the view of the table."""

    def __init__(self, envs: Envs, connection: TrainerConnection, policy: JoinPolicy) -> None:
        self._envs, self._connection = envs, connection
        self._join = introduction(envs, policy.first_slot, bool(connection.secret))
        connection.frames = RequestFrames(envs.size, envs.observations, envs.actions)
        self._patience, self._reconnect_timeout = policy.connect_timeout, policy.reconnect_timeout
        self._lock = threading.Lock()  # held for I/O, and free while the envs run
        self._welcome: m.Welcome | None = None
        self._limit = 0  # of a reply's size
        self.served = 0  # the number of the last request that was run
        self._reply = IN_THE_TABLE
        self._table: TableView | None = None  # the newest
        self._sheet: Sheet | None = None  # the table's, while its request is open
        self._memory: Any = None  # for batches
        self._waiter, self._spin = Waiter(connection.poller), False
        self._replied_on: object = None  # the link that the reply went out on
        self._ending: m.Stop | Exception | None = None
        self._down_since: float | None = time.monotonic()
        self._pause = _FIRST_PAUSE
        self._said: str | None = None  # why the last attempt to connect failed
        self._next_timers = 0.0
        self._wait_period = connection.settings.keepalive / 2

    def run(self) -> m.Stop:
        """Serve until the server says stop."""
        background = BackgroundPoller(
            self._lock, self._serve_in_background, min(1.0, self._wait_period)
        )
        leaving = None
        try:
            return self._serve()
        except BaseException as error:
            leaving = type(error).__name__
            raise
        finally:
            background.stop()
            self._hang_up(leaving)

    def _hang_up(self, leaving: str | None) -> None:
        """`leaving` is the reason that the server is given, if it has not itself said stop."""
        if self.served:
            self._envs.note_use()
        try:
            if leaving and self._connection.link:
                self._connection.link.send(m.pack_message(m.Leave(leaving)))
        finally:
            self._connection.hang_up()
            if self._table and not self._connection.in_a_fork:
                self._table.close()

    def _serve(self) -> m.Stop:
        connection, envs, lock = self._connection, self._envs, self._lock
        while True:
            with lock:
                request = self._sheet and self._reply is IN_THE_TABLE and self._next_in_the_table()
                if not request:
                    self._send_reply()
                    request = self._next_request()
                    if type(request) is m.Stop:
                        return request
            self._reply = worker.run(envs, request, self._memory, self._limit, self._sheet)
            if connection.in_a_fork:
                connection.check_not_in_a_fork()

    def _next_in_the_table(self) -> Any:
        """End the turn, and wait once. Most often that brings the next request."""
        table: Any = self._table
        table.end_turn(True)
        connection = self._connection
        if table.link is connection.link and not connection.inbox:
            self._waiter.wait(self._wait_period, self._spin, table.watched)
            if table.link is connection.link and (request := table.take(self.served + 1)):
                self.served, self._replied_on = request.seq, None
                return request if request.into is None else self._begin(request)
        self._sheet = None
        return None

    def _send_reply(self) -> None:
        """At most once on each link: a second copy would be a result that nobody asked for."""
        if self._sheet is not None:
            self._sheet = None
            self._table.end_turn(self._reply is IN_THE_TABLE)  # type: ignore[union-attr]
        if self._reply is not IN_THE_TABLE:
            link = self._connection.link
            if link is not self._replied_on and link:
                link.send(*self._reply)
                self._replied_on = link

    def _wait(self, spin: bool, table: TableView | None) -> None:
        self._waiter.wait(self._wait_period, spin, table.watched if table else None)

    def _begin(self, request: Any) -> Any:
        self.served, self._replied_on = request.seq, None
        if isinstance(request, m.Advance):
            self._spin, link = request.spin, self._connection.link
            if request.into and link and link.region:
                self._memory = link.region.memory
        return request

    def _sit_at(self, laid: m.Table) -> None:
        connection, envs = self._connection, self._envs
        if self._table:
            self._table.close()
        self._table = None
        if connection.link:
            try:
                self._table = TableView(laid, connection.link, connection.poller, envs)
            except (LookupError, TypeError, ValueError, ProtocolError) as error:
                raise connection.blame(f"its table does not fit ({error!r})") from None

    def _next_request(self, once: bool = False) -> Any:
        """Or a stop. With `once`, it is None if one wait brings neither, or the link is down."""
        connection, inbox, spin = self._connection, self._connection.inbox, self._spin
        while True:
            table = self._table
            if table is not None and table.link is not connection.link:
                table = None  # on a new link, the server repeats what it has asked in it
            if not inbox and connection.link:
                self._wait(spin, table)
            if inbox:
                message = inbox.popleft()
                if getattr(message, "seq", 0) == self.served + 1 and connection.link:
                    return self._begin(message)
                if type(message) is m.Stop:
                    return message
                if type(message) is m.Table:
                    self._sit_at(message)
                    continue
                if not isinstance(message, m.Request) or not 0 <= message.seq - self.served <= 1:
                    raise connection.blame(
                        message if isinstance(message, Exception) else "out of order"
                    )
                self._send_reply()  # it ran already, and the answer was lost with the old link
            elif table is not None and connection.link and (request := table.take(self.served + 1)):
                self._sheet = table.sheet
                return self._begin(request)
            elif isinstance(self._ending, Exception):
                raise self._ending
            elif self._ending:
                return self._ending
            elif once:
                self._check_timers()
                return None
            elif connection.link is None:
                self._connect()
            else:
                self._check_timers()
                spin = False

    def _check_timers(self) -> None:
        now = time.monotonic()
        if now >= self._next_timers:
            self._next_timers = now + 0.05
            self._connection.poller.check_timers(now)

    def _connect(self) -> None:
        while not self._try_once():
            time.sleep(self._pause_after_failing())

    def _pause_after_failing(self) -> float:
        """Note an attempt that settled nothing. Returns how long to wait before the next."""
        connection = self._connection
        if self._said != connection.why_down:
            self._said = connection.why_down
            log.info("Waiting for a stepwire server at %s (%s).", connection.address, self._said)
        connection.poller.poll(0)
        self._check_timers()
        pause, self._pause = self._pause, min(self._pause * 2, _LONGEST_PAUSE)
        return pause

    def _try_once(self) -> bool:
        """Whether the attempt settled anything: a link, a stop, or the end of our patience."""
        connection = self._connection
        if self._down_since is None:
            self._down_since = time.monotonic()
            log.info(
                "The link to %s is down (%s). Reconnecting.",
                connection.address,
                connection.why_down,
            )
        # Only a client whose envs have been used belongs to one run.
        run = self._welcome.run if self._welcome and self.served else None
        answer = connection.open(
            lambda proof: msgspec.structs.replace(self._join, proof=proof, run=run)
        )
        if type(answer) is m.Stop:
            connection.why_down = printable(answer.reason)
        if type(answer) is m.Welcome:
            if run is None:
                self._envs.prepare(answer.features, answer.max_depth, bool(connection.secret))
            log.info("%s the run at %s.", "Resumed" if run else "Joined", connection.address)
            self._welcome, self._limit, self._down_since = answer, answer.max_message_bytes, None
            self._patience, self._pause, self._said = self._reconnect_timeout, _FIRST_PAUSE, None
        elif type(answer) is m.Stop and answer.code != "wait":
            self._ending = answer
        elif answer is not None and type(answer) is not m.Stop:
            raise connection.blame("out of order")
        elif self._patience is not None and time.monotonic() > self._down_since + self._patience:
            option = "reconnect" if self._welcome else "connect"
            what = "had room" if answer else "answered"
            self._ending = ServerGone(
                f"No stepwire server {what} at {connection.address} for {self._patience:g} s "
                f"({connection.why_down}). To wait longer, raise --{option}-timeout."
            )
        else:
            return False
        return True

    def _serve_in_background(self) -> bool:
        try:
            self._tend_the_link()
        except Exception as error:
            self._ending = error
        return False

    def _tend_the_link(self) -> None:
        """While an env is slow: keep the link alive, or bring it back."""
        connection = self._connection
        if connection.link:
            while connection.poller.poll(0) and connection.link:
                pass
            self._check_timers()
        stopped = any(not isinstance(each, (m.Request, m.Table)) for each in connection.inbox)
        if not connection.link and not stopped and not self._ending:
            self._connect_in_background()

    def _connect_in_background(self) -> None:
        if self.served:
            self._try_once()
