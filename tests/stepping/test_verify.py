"""verify=True catches each planted fault on its own step, wherever it is planted."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from stepwire import BridgeServer, ClientLost, Diverged
from stepwire._client.serving import worker
from stepwire._client.serving.replies import ReplyBuilder
from stepwire.gym import BridgeVectorEnv
from stepwire.sb3 import BridgeVecEnv
from tests.helpers.envs import Sampler
from tests.helpers.faults import LARGE, Client, Walk
from tests.helpers.proxy import Proxy
from tests.helpers.support import LINKS, address

ACTIONS = np.arange(6, dtype=np.float32).reshape(3, 2)
FLAGS = "terminated", "truncated"


class Ending(Walk):
    """Slot 2's episode is truncated at the third step, and the others go on."""

    def __init__(self, index, size):
        super().__init__(index, size, ends=0)
        self.left = 3 if index == 2 else 99

    def step(self, action):
        self.left -= 1
        return *super().step(action)[:3], self.left == 0, {}


def flip(array, index):
    array[index : index + 1].view(np.uint8).flat[0] ^= 1


def swap(data):
    data.observations[[1, 2]] = data.observations[[2, 1]]


def stale(data):
    data.observations[1] = data.earlier[1]


# What to do to a step's data, and the slot and field that must be named.
FAULTS = {
    "flipped bit": (lambda data: flip(data.observations, 2), 2, "observation"),
    "swapped slots": (swap, 1, "observation"),
    "stale observation": (stale, 1, "observation"),
    "dropped terminal observation": (lambda data: data.finals.clear(), 2, "final observation"),
    "changed reward": (lambda data: np.add.at(data.rewards, 1, 0.01), 1, "reward"),
    "raised flag": (lambda data: flip(data.terminated, 0), 0, "terminated"),
    "lowered flag": (lambda data: flip(data.truncated, 2), 2, "truncated"),
}


@pytest.fixture
def verifying(closing):
    def start(link=LINKS[0], size=3, **options):
        server = closing(BridgeServer(3, listen=address(link), **{"verify": True, **options}))
        Client([partial(Ending, slot, size) for slot in range(3)], server.addresses[0])
        return server

    return start


def caught_at_the_third_step(step, plant, slot, field):
    step(ACTIONS)
    second = step(ACTIONS)
    plant(np.array(second[0] if isinstance(second, tuple) else second.observations))
    with pytest.raises(Diverged, match=rf"\(slot {slot}\) .* step 3: the {field} that") as caught:
        step(ACTIONS)
    assert (caught.value.slots, caught.value.step) == ((slot,), 3)


def drop_finals(reply):
    reply._final_rows.clear()
    reply._sheet.final_schemas[:] = bytes(reply.size)


def plant_in_the_client(monkeypatch, fault, earlier):
    real = ReplyBuilder.finish

    def finish(reply, *arguments):
        flags = {name: np.frombuffer(getattr(reply, name), bool) for name in FLAGS}
        data = {"observations": reply.columns[0], "rewards": np.frombuffer(reply.rewards)}
        finals = SimpleNamespace(clear=partial(drop_finals, reply))
        fault(SimpleNamespace(**data, **flags, finals=finals, earlier=earlier))
        return real(reply, *arguments)

    monkeypatch.setattr(ReplyBuilder, "finish", finish)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_between_the_env_and_the_link(link, name, verifying, monkeypatch):
    fault, *where = FAULTS[name]
    server = verifying(link, LARGE)
    server.reset(0)
    caught_at_the_third_step(server.step, partial(plant_in_the_client, monkeypatch, fault), *where)


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize(
    "adapter",
    [BridgeVecEnv, partial(BridgeVectorEnv, autoreset_mode="SameStep")],
    ids=["sb3", "gym"],
)
def test_a_fault_in_the_adapter(adapter, name, verifying, monkeypatch):
    fault, *where = FAULTS[name]
    env = adapter(verifying())
    env.reset()
    real = env.server.recv

    def recv(earlier):
        batch = real()
        names = "observations", "rewards", *FLAGS, "finals"
        fault(SimpleNamespace(**{name: getattr(batch, name) for name in names}, earlier=earlier))
        return batch

    def plant(earlier):
        monkeypatch.setattr(env.server, "recv", partial(recv, earlier))

    caught_at_the_third_step(env.step, plant, *where)


def test_a_changed_action(link, verifying, monkeypatch):
    server, real = verifying(link), worker.run
    server.reset(0)

    def run(envs, request, *rest):
        (column,) = request.actions
        if isinstance(column, np.ndarray):  # in the table
            flip(column, 1)
        else:
            column.data = column.data[:8] + bytes([column.data[8] ^ 1]) + column.data[9:]
        return real(envs, request, *rest)

    def plant(_):
        monkeypatch.setattr(worker, "run", run)

    caught_at_the_third_step(server.step, plant, 1, "action")


@pytest.mark.parametrize("verify", [True, False])
def test_a_bit_flipped_on_the_way_is_caught_only_by_verify(closing, verify):
    server = closing(BridgeServer(1, listen=address("tcp"), verify=verify))
    proxy = closing(Proxy(server.addresses[0]))
    Client(Walk, proxy.address)
    true = server.reset(0).observations.tobytes()
    false = bytes([true[0] ^ 1]) + true[1:]
    proxy.change = lambda data: data.replace(true, false)
    if verify:
        with pytest.raises(Diverged, match="step 0: the observation"):
            server.reset(0)
    else:
        assert server.reset(0).observations.tobytes() == false


@pytest.mark.parametrize("request_", ["step", "reset", "chunk"])
def test_a_fault_in_a_masked_slot_or_a_chunk(request_, verifying, monkeypatch):
    server, mask = verifying(), np.array([True, False, False])
    server.reset(0)
    ask = {
        "step": partial(server.step, ACTIONS, mask),
        "reset": partial(server.reset, mask=mask),
        "chunk": partial(server.step_chunk, np.ones((3, 4, 2))),
    }[request_]
    ask()
    plant_in_the_client(monkeypatch, swap, None)
    with pytest.raises(Diverged, match=r"\(slot 1\).*the observation"):
        ask()


def test_a_masked_env_whose_array_a_call_has_changed_is_no_fault(closing):
    class InPlace(Walk):
        def reset(self, **arguments):
            self.array = super().reset(**arguments)[0]
            return self.array, {}

        def nudge(self):
            self.array += 1

    server = closing(BridgeServer(1, listen=address(LINKS[0]), verify=True))
    Client(InPlace, server.addresses[0])
    first = server.reset().observations
    server.call("call", "nudge")
    assert (server.step(ACTIONS[:1], np.array([False])).observations == first + 1).all()


def test_replay_without_verify_still_misses_no_terminal_observation(verifying, monkeypatch):
    server = verifying(verify=False, on_client_lost="replay", max_restarts=0)
    server.reset(0)
    server.step(ACTIONS), server.step(ACTIONS)
    plant_in_the_client(monkeypatch, FAULTS["dropped terminal observation"][0], None)
    with pytest.raises(ClientLost, match="final observations"):
        server.step(ACTIONS)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(4),
        spaces.Box(0, 1, ()),
        spaces.Box(0, 1, (0,)),
        spaces.Dict(b=spaces.MultiBinary(3), a=spaces.Tuple([spaces.Text(4), spaces.Discrete(2)])),
        spaces.Sequence(spaces.Box(0, 1, (2,))),
        spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
    ],
    ids=str,
)
def test_no_kind_of_space_raises_a_false_alarm(closing, space):
    server = closing(BridgeServer(2, listen=address(LINKS[0]), verify=True))
    Client([partial(Sampler, space, space)] * 2, server.addresses[0])
    env = BridgeVectorEnv(server, autoreset_mode="SameStep")
    env.reset(seed=0)
    env.action_space.seed(0)
    assert sum("final_obs" in env.step(env.action_space.sample())[4] for _ in range(10)) > 1
