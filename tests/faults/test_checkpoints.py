"""state_dict and load_state_dict: a new run goes on exactly where another was saved."""

import contextlib
import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwire import BridgeError, BridgeServer, Diverged, RemoteError
from tests.helpers.faults import MODES, PAIRS, Client, Course, Crash, Mirror, Walk
from tests.helpers.support import LINKS, address, assert_same, log_rows


class Resuming(Mirror):
    """A Mirror that can move to a new run, whose slots are divided differently."""

    kind = Course

    def __init__(self, mode, **options):
        self.options = {"on_client_lost": "replay", "timeout": 60, "max_restarts": 50, **options}
        super().__init__(BridgeServer(4, listen=address(LINKS[0]), **self.options), mode=mode)

    def resume(self, state, groups=PAIRS, link=LINKS[0]):
        self.server.close()
        self.server = BridgeServer(4, listen=address(link), **self.options)
        for slots in groups:
            makers = [partial(self.make, slot, fuse=self.fuses[slot // 2]) for slot in slots]
            Client(makers, self.server.addresses[0], first_slot=slots[0])
        batch = self.server.load_state_dict(pickle.loads(pickle.dumps(state)))
        assert_same(batch.observations, np.stack(self.shown))
        assert set(self.server.ended) == self.over

    def meddle(self, op, name, args, slots):
        """Does a call to both sides. If it fails on one, it must on the other."""
        try:
            for at, slot in enumerate(slots):
                env = self.envs[slot]
                setattr(env, name, args[at]) if op == "set" else getattr(env, name)(*args)
            outcome = contextlib.nullcontext()
        except ValueError:
            outcome = pytest.raises(RemoteError)
        with outcome:
            self.server.call(op, name, args, slots=slots)

    def close(self):
        self.server.close()


DIVISIONS = [PAIRS, [[0, 1, 2, 3]], [[0], [1, 2, 3]], [[0], [1], [2], [3]]]
some_slots = st.lists(st.integers(0, 3), min_size=1, max_size=4, unique=True).map(sorted)
events = st.one_of(
    st.tuples(st.just("move"), st.integers(1, 6)),
    st.tuples(st.just("kill"), st.integers(0, 1)),
    st.tuples(st.just("set"), st.tuples(some_slots, st.permutations([2, 5, 7, 10]))),
    st.tuples(st.just("call"), st.tuples(st.sampled_from(["promote", "nudge"]), some_slots)),
    st.tuples(st.just("failing call"), st.integers(0, 3)),
    st.tuples(st.just("checkpoint"), st.sampled_from(DIVISIONS)),
)


def test_any_mix_of_calls_kills_and_checkpoints_is_the_in_process_run():
    done = []

    @settings(max_examples=25)
    @given(
        st.sampled_from(MODES),
        st.sampled_from(["auto", "episode", "start"]),
        st.lists(events, min_size=15),
    )
    def run(mode, replay_from, script):
        with contextlib.closing(Resuming(mode, replay_from=replay_from)) as mirror:
            for event, detail in script:
                if event == "kill":
                    mirror.fuses[detail][:] = [Crash]
                elif event == "set":
                    mirror.meddle("set", "level", detail[1][: len(detail[0])], detail[0])
                elif event == "call":
                    mirror.meddle("call", detail[0], [], detail[1])
                elif event == "failing call":
                    mirror.meddle("call", "promote", [0], [detail])
                elif event == "checkpoint":
                    mirror.resume(mirror.server.state_dict(), detail)
                for _ in range(detail if event == "move" else 0):
                    mirror.move()
                done.append(event)
            assert mirror.server.call("get", "level") == [env.level for env in mirror.envs]

    run()
    assert min(map(done.count, ["kill", "set", "call", "failing call", "checkpoint"])) > 20


def test_the_log_follows_a_checkpoint_back_and_keeps_the_later_rows_aside(closing, link, tmp_path):
    log, aside = tmp_path / "log.csv", tmp_path / "log.csv.undone"
    mirror = closing(Resuming("same_step", episode_log=log))
    for _ in range(20):
        mirror.step()
    state, before = mirror.server.state_dict(), log_rows(log)
    for _ in range(20):
        mirror.server.step(np.ones((4, 2)))
    later = log_rows(log)[len(before) :]
    for _ in range(2):
        mirror.resume(state, [[0], [1, 2, 3]], link)
        assert (log_rows(log), log_rows(aside)) == (before, later)
    for _ in range(20):
        mirror.step()
    mirror.close()

    undisturbed = closing(Resuming("same_step", episode_log=tmp_path / "other.csv"))
    for _ in range(40):
        undisturbed.step()
    assert later and log.read_bytes() == (tmp_path / "other.csv").read_bytes()


@pytest.fixture
def running(replaying):
    def start(make=Walk, count=1, **options):
        server = replaying(count, **{"on_client_lost": "raise", "checkpoints": True, **options})
        Client([make] * count, server.addresses[0])
        return server

    return start


def saved_after_some_steps(server):
    server.reset(0)
    for _ in range(30):
        server.step(np.zeros((1, 2)))
    return server.state_dict()


def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(running):
    state = saved_after_some_steps(running())
    for server, given_state, message in [
        (running(), {**state, "data": state["data"][:-9]}, "damaged"),
        (running(), {**state, "version": 3}, "version 3.*upgrade"),
        (running(), {"weights": 1}, "not a checkpoint"),
        (running(partial(Walk, size=4)), state, r"another observation_space.*\(3,\).*\(4,\)"),
        (running(count=2), state, "another num_envs"),
        (running(checkpoints=False), state, "checkpoints=True"),
    ]:
        with pytest.raises(BridgeError, match=message):
            server.load_state_dict(given_state)
        expected = Walk(size=server.observation_space.shape[0]).reset(seed=4)[0]
        assert_same(server.reset(4).observations[0], expected)


def test_a_run_that_has_begun_takes_no_checkpoint(running):
    state = saved_after_some_steps(server := running())
    with pytest.raises(BridgeError, match="into a new run"):
        server.load_state_dict(state)


def test_envs_that_do_not_repeat_what_was_saved_stop_the_run(running):
    state = saved_after_some_steps(running(noisy := partial(Walk, hidden=True)))
    with pytest.raises(Diverged, match=r'was to restore a checkpoint.*envs="reset"'):
        running(noisy).load_state_dict(state)


def test_a_record_with_a_gap_is_saved_only_if_it_has_the_history(running):
    endless = partial(Walk, ends=0)
    state = saved_after_some_steps(saved := running(endless, max_replay_bytes=5000))
    (loaded := running(endless)).load_state_dict(state)
    assert_same(*(each.step(np.ones((1, 2))).observations for each in (loaded, saved)))
    with pytest.raises(BridgeError, match="too long for max_replay_bytes"):
        saved_after_some_steps(running(endless, max_replay_bytes=5000, replay_from="episode"))
