"""Hypothesis drives recovery with no socket: it picks who moves next, and who is lost when."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwire import Diverged
from tests.helpers.faults import MODES, Crash, Mirror, Truncating
from tests.helpers.socketless import SocketlessServer


def mirror_of(kind, policy, mode, chance):
    class Socketless(kind):
        def start_clients(self, makers, connect, options):
            self.server.serve(makers)

    return Socketless(SocketlessServer(4, policy, chance.choice), mode=mode)


def restarts(mirror):
    return sum(seat.restarts for seat in mirror.server.core.seats)


def test_a_replayed_run_is_the_in_process_one_whenever_clients_are_lost():
    seen = []

    @settings(max_examples=60)
    @given(
        st.sampled_from(MODES),
        st.lists(st.sampled_from(["move", "move", "move", "lose", "set"]), min_size=12),
        st.randoms(use_true_random=False),
    )
    def run(mode, events, chance):
        mirror = mirror_of(Mirror, "replay", mode, chance)
        for turn, event in enumerate(events):
            if event == "lose":  # before its answer, after it, or in the middle of a replay
                mirror.server.unlucky = 3
            elif event == "set":
                slot = chance.randrange(4)
                mirror.server.call("set", "gain", [turn], [slot])
                mirror.envs[slot].gain = turn
            mirror.move()
        assert mirror.server.call("get", "gain", [], range(4)) == [e.gain for e in mirror.envs]
        assert mirror.server.episodes.finished == len(mirror.episodes)
        seen.append((restarts(mirror), mirror.server.most_recovering))

    run()
    assert sum(count for count, _ in seen) > 100
    assert max(together for _, together in seen) == 2


def test_each_lost_episode_is_cut_once_whoever_moves_first():
    cuts = []

    @settings(max_examples=60)
    @given(
        st.sampled_from(MODES),
        st.lists(st.sets(st.integers(0, 1)), min_size=12),
        st.randoms(use_true_random=False),
    )
    def run(mode, crashes, chance):
        mirror = mirror_of(Truncating, "truncate", mode, chance)
        for clients in crashes:
            for client in () if mirror.owed else clients:
                mirror.fuses[client][:] = [Crash]
            mirror.move()
        assert mirror.server.episodes.finished == len(mirror.episodes)
        cuts.append(mirror.cut)

    run()
    assert sum(cuts) > 100


@settings(max_examples=5)
@given(st.randoms(use_true_random=False))
def test_a_replacement_that_differs_is_found_out(chance):
    mirror = mirror_of(Mirror, "replay", "same_step", chance)
    mirror.step()
    makers = mirror.server._makers[2]
    makers[1].keywords["hidden"] = True
    mirror.fuses[1].append(Crash)
    with pytest.raises(Diverged, match=r"\(slot 3\).* the observation differs"):
        mirror.step()
