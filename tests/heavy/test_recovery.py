"""With default options, clients in processes of their own, and real libraries' envs."""

import contextlib
import copy
import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Local
from tests.helpers import hiding
from tests.helpers.faults import kill
from tests.helpers.support import assert_same, pids

pytestmark = pytest.mark.timeout(900)


class Disturbed(contextlib.AbstractContextManager):
    """A run through the bridge that can be killed and resumed. At its end, it is done in-process.

    Not before that, since `Local` gives its clients whatever this process's modules hold.
    """

    def __init__(self, makers, theirs=None, mode="NextStep"):
        self._makers, self._theirs, self._mode = makers, theirs or makers, mode
        self._ours, self._done = self._bridge(1), []
        self._actions = copy.deepcopy(self._ours.action_space)
        self._actions.seed(0)
        self.do(lambda envs: envs.reset(seed=0)[0])

    def _bridge(self, clients):
        options = {"on_client_lost": "replay", "autoreset_mode": self._mode}
        return BridgeVectorEnv(launcher=Local(self._makers, clients), **options)

    def do(self, action):
        self._done.append((action, result := action(self._ours)))
        return result

    def step(self, count):
        for _ in range(count):
            self.do(partial(lambda actions, envs: envs.step(actions)[:4], self._actions.sample()))

    def set(self, gain):
        self.do(lambda envs: envs.set_attr("gain", gain))

    def kill(self, client=0):
        kill(pids(self._ours.server)[client])
        self.step(1)

    def resume(self, clients=1):
        state = pickle.dumps(self._ours.state_dict())
        self._ours.close()
        self._ours = self._bridge(clients)
        self._ours.load_state_dict(pickle.loads(state))

    def __exit__(self, failure, *_):
        self._ours.close()
        if not failure:
            theirs = SyncVectorEnv(self._theirs, autoreset_mode=self._mode)
            for action, result in self._done:
                assert_same(result, action(theirs))
            theirs.close()


events = st.one_of(
    st.tuples(st.just("step"), st.integers(1, 25)),
    st.tuples(st.just("kill"), st.integers(-1, 0)),
    st.tuples(st.just("resume"), st.integers(1, 2)),
    st.tuples(st.just("set"), st.integers(2, 4)),
)


@pytest.mark.parametrize("place", hiding.PLACES)
def test_any_hiding_place_and_mix_of_kills_and_checkpoints_is_the_in_process_run(place):
    done = []

    @settings(max_examples=3, phases=[Phase.generate])  # shrinking would take minutes
    @given(
        st.sampled_from(hiding.OF_THE_ENV),
        st.sampled_from([50, 0, 20]),
        st.sampled_from(["NextStep", "SameStep"]),
        st.lists(events, min_size=2, max_size=5),
        st.permutations([("kill", 0), ("resume", 2), ("step", 9)]),
    )
    def run(other_place, shows_at, mode, some, others):
        hiding.forget()
        makers = [partial(hiding.Hider, each, shows_at) for each in (place, other_place)]
        with Disturbed(makers, mode=mode) as run:
            for event, number in [("step", 12), *some, *others]:
                getattr(run, event)(number)
                done.append(event)
            run.step(300)

    run()
    assert min(done.count("kill"), done.count("resume")) >= 3


def test_bipedal_walker_which_keeps_its_world_across_resets(caplog):
    with Disturbed([partial(gymnasium.make, "BipedalWalker-v3", max_episode_steps=40)] * 2) as run:
        for count in (83, 17, 65):  # the first is just after a reset, where nothing shows yet
            run.step(count)
            run.kill()
        run.resume(clients=2)
        run.step(300)
    assert "A fingerprint cannot show the state of the env in slot 0: BipedalWalker." in caplog.text


def test_record_video_ends_with_the_files_of_an_undisturbed_run(tmp_path):
    def make(folder):
        env = gymnasium.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=8)
        return gymnasium.wrappers.RecordVideo(env, str(tmp_path / folder), lambda n: n % 2 == 0)

    with Disturbed([partial(make, "ours")], [partial(make, "theirs")]) as run:
        run.step(30), run.kill(), run.step(8), run.resume(), run.step(20)
    ours, theirs = (
        {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}
        for folder in ("ours", "theirs")
    )
    assert ours == theirs and len(ours) > 3


def collecting():
    import minari

    class Unseeded(gymnasium.Wrapper):
        """Left to itself, the collector gives every reset a random seed."""

        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed, options={"minari_autoseed": False})

        def finish(self, name):
            episodes = self.env.create_dataset(name).iterate_episodes()
            return [episode.observations for episode in episodes]

    env = gymnasium.make("CartPole-v1", max_episode_steps=5)
    return Unseeded(minari.DataCollector(env, data_format="hdf5"))


def test_minaris_collector_keeps_every_episode(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with Disturbed([collecting]) as run:
        run.step(44), run.kill(), run.step(15)
        (episodes,) = run.do(lambda envs: envs.call("finish", f"{type(envs).__name__}-v0"))
    assert len(episodes) == 10 and np.ptp(episodes) > 0
