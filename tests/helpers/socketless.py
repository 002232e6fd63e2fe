"""The server's core, requests and assembly, joined to real client code by function calls."""

from contextlib import ExitStack
from types import SimpleNamespace

from stepwire._client.serving import worker
from stepwire._client.serving.envs import EnvList
from stepwire._client.session import introduction
from stepwire._options import parse_options
from stepwire._wire import messages as m
from stepwire._wire.frames import MARK, RequestFrames
from stepwire.server._joining.introductions import read_join
from stepwire.server._joining.run_spaces import RunSpaces
from stepwire.server._notices import Notices
from stepwire.server._policies import choose_policy
from stepwire.server._state import Core, Presence
from stepwire.server._stepper import Stepper
from stepwire.server._stepping.counting import Counting
from stepwire.server._stepping.episodes import Episodes
from stepwire.server._stepping.requests import RequestBuilder
from stepwire.server._stepping.verify import Verifier
from stepwire.server._tables import Seating
from tests.helpers.faults import Crash


class SocketlessServer:
    """Has BridgeServer's `reset`, `step` and `call`. `choose` picks one of a list, for each turn.

    It decides which seat moves next, whether a replacement speaks columns, and with `unlucky`
    whether a client is lost instead.
    """

    def __init__(self, num_envs, policy, choose):
        self.options = parse_options(num_envs=num_envs, verify=True, on_client_lost=policy)
        self.choose = choose
        self.episodes = Episodes(num_envs)
        self.core = Core(
            num_envs, choose_policy(self.options, self.episodes.over, ExitStack()), 1000
        )
        self.unlucky = 0  # how many losses may yet be chosen
        self.most_recovering = 0  # side by side
        self._makers, self._envs = {}, {}

    def serve(self, makers):
        for first, each in zip(range(0, 4, 2), makers, strict=True):
            self._makers[first] = each
            client = self._join(first).client
        layouts = client.observations, client.actions
        self._requests = RequestBuilder(self.options, self.core, self.episodes, client.actions)
        on_links = Seating(self.core.seats)
        tables = SimpleNamespace(seating=on_links, seating_for=lambda form: on_links)
        clients = SimpleNamespace(tables=tables, max_concurrency=None)
        clients.ask_for_step = lambda pending: self._ask(pending.requests, pending.step)
        loop = SimpleNamespace(clients=clients, wait_for_answers=self._wait)
        parts = self.core, loop, self._requests, Counting(self.episodes, Notices())
        self._stepper = Stepper(*parts, layouts[0], Verifier(self.core.seats, *layouts), None, id)
        self.core.start(self._requests.request_for)

    def _join(self, first):
        envs = self._envs[first] = EnvList([make() for make in self._makers[first]])
        granted = ["digest", "replay", *self.choose([["columns"], []])]
        envs.prepare(granted, 64)
        join = m.unpack_message(m.FROM_STRANGER, [m.pack_message(introduction(envs, first))])
        client = read_join(join, "a client", self.options, RunSpaces(self.options), granted)
        return self.core.join(client, envs.size, first)

    def _ask(self, requests, step):
        for seat, request in requests.items():
            self.core.ask(seat, request, step)

    def _wait(self):
        core = self.core
        while core.unanswered:
            core.check_health()
            assert not core.given_up
            seat = self.choose([seat for seat in core.seats if seat.task or self.unlucky])
            if seat.presence is Presence.LOST:
                core.recover(self._join(seat.start))
            elif self.unlucky and self.choose([False, False, False, True]):
                self.unlucky -= 1
                core.lose(seat, "it was unlucky")
            elif seat.request:
                self._answer(seat)
            recovering = sum(seat.recovery is not None for seat in core.seats)
            self.most_recovering = max(self.most_recovering, recovering)

    def _answer(self, seat):
        envs, dialect = self._envs[seat.start], seat.client.dialect
        message = dialect.encode(seat.request)
        if message[:4] == MARK:
            request = RequestFrames(envs.size, envs.observations, envs.actions).read(message)
        else:
            request = m.unpack_message(m.FROM_SERVER, [message])
        try:
            reply, buffers = worker.run(envs, request, None, 1 << 20)
        except Crash:
            self.core.lose(seat, "it crashed")
        else:
            self.core.answer(seat, dialect.decode([reply, *map(bytes, buffers)], seat.request))

    def reset(self, seeds=None, options=None, mask=None):
        self._stepper.send(self._requests.reset(seeds, options, mask, rebuild=False))
        return self._stepper.receive()

    def step(self, actions, mask=None, autoreset="same_step"):
        self._stepper.step(actions, mask, autoreset)
        return self._stepper.receive()

    def call(self, op, name, args, slots):
        calls = self._requests.calls(op, name, args, {}, slots)
        self._ask(calls, self.episodes.step)
        self._wait()
        return [value for reply in self.core.collect(calls).values() for value in reply.values]
