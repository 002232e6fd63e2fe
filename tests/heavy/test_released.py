"""What users wrote for the last release, and stored with it, works with today's code."""

import ast
import json
import pickle
import re
import sys

import gymnasium
import numpy as np
import pytest

from stepwire import BridgeServer
from stepwire._options import parse_options
from tests.heavy import stored
from tests.heavy.pythons import passed_checks, run_python
from tests.helpers.support import ROOT, address, assert_same, log_rows

RELEASE = ROOT / ".venv-released" / "release"
OLD, NEW = ROOT / ".venv-released" / "bin" / "python", sys.executable

pytestmark = pytest.mark.timeout(600)


def test_the_two_pythons_have_different_stepwires():
    script = "import stepwire; print(stepwire.__file__)"
    assert ".venv-released" in run_python(OLD, "-c", script)
    assert str(ROOT / "src") in run_python(NEW, "-c", script)


@pytest.mark.parametrize(("trainer", "client"), [(OLD, NEW), (NEW, OLD)], ids=["old", "new"])
def test_a_trainer_is_served_by_the_other_version_s_client(trainer, client):
    checks = "vector,masks,replaced,single,calls,batched,sb3"
    assert passed_checks(trainer, client, checks) == checks.split(",")


def test_released_clients_give_first_ready_batches_and_restore_a_checkpoint(closing, spawn):
    def start():
        server = closing(BridgeServer(3, listen=address("tcp"), verify=True, checkpoints=True))
        for _ in range(3):
            spawn(OLD, "-m", "stepwire", "client", "CartPole-v1", "--connect", server.addresses[0])
        return server

    server, envs = start(), [gymnasium.make("CartPole-v1") for _ in range(3)]
    server.reset(0)
    shown = np.stack([env.reset(seed=slot)[0] for slot, env in enumerate(envs)])
    server.send(np.ones(3, int))
    for turn in range(40):
        batch = server.recv(1 if turn < 39 else None)
        for slot in batch.slots:
            observation, _, terminated, *_ = envs[slot].step(1)
            shown[slot] = envs[slot].reset()[0] if terminated else observation
        assert_same(batch.observations, shown[batch.slots])
        if turn < 39:
            server.send([1], slots=batch.slots)
    assert_same(start().load_state_dict(server.state_dict()).observations, shown)


def test_a_released_episode_log_is_continued(tmp_path):
    script = """if True:
        import sys
        from stepwire import BridgeServer
        from stepwire.launch import Local

        launcher = Local("tests.helpers.envs:Counter")
        with BridgeServer(2, launcher=launcher, episode_log=sys.argv[1]) as run:
            run.reset()
            for _ in range(6):
                run.step([[0], [0]])
    """
    logs = tmp_path / "continued.csv", tmp_path / "released.csv"
    for log, pythons in zip(logs, [(OLD, NEW), (OLD, OLD)], strict=True):
        for python in pythons:
            run_python(python, "-c", script, log)
    assert logs[0].read_bytes() == logs[1].read_bytes()
    assert [row[2] for row in log_rows(logs[0]) if row[1] == 0] == [1, 2, 3, 4]


@pytest.mark.parametrize("replay_from", ["episode", "start"])
def test_a_released_checkpoint_of_the_envs_goes_on_as_in_process(tmp_path, replay_from):
    run_python(OLD, "-m", stored.__name__, "save_envs", tmp_path, replay_from)
    state = pickle.loads((tmp_path / "envs.pickle").read_bytes())
    in_process = gymnasium.vector.SyncVectorEnv([stored.POLE] * 4, autoreset_mode="SameStep")
    expected = [stored.begin(in_process), stored.go_on(in_process)]
    for loaded_with in (replay_from, "auto"):
        with stored.vector_env(loaded_with, clients=1) as envs:
            assert_same([envs.load_state_dict(state)[0], stored.go_on(envs)], expected)
    # Saved again, it has today's format, and a history that begins with what restored it.
    with stored.vector_env("auto", clients=2) as envs:
        envs.load_state_dict(state)
        state = envs.state_dict()
    with stored.vector_env("start", clients=1) as envs:
        assert_same([envs.load_state_dict(state)[0], stored.go_on(envs)], expected)


def test_a_released_client_repeats_the_whole_history_on_envs_that_it_has_made_anew(spawn, caplog):
    where, env, ones = address("shm"), "tests.helpers.faults:Ageing", np.ones((1, 2))

    def start_client():
        return spawn(OLD, "-m", "stepwire", "client", env, "--connect", where, "--stay")

    def go_on(server):
        return [server.step(ones).observations for _ in range(30)]

    first = start_client()
    with BridgeServer(1, listen=where, on_client_lost="replay") as server:
        server.reset(0), go_on(server)
        state, expected = server.state_dict(), go_on(server)
    with BridgeServer(1, listen=where, on_client_lost="replay") as server:
        server.load_state_dict(state)
        first.kill(), start_client()
        assert_same(go_on(server), expected)
    assert caplog.text.count("whole history. It sends no fingerprints") == 2


def test_a_released_sb3_checkpoint_ends_with_the_in_process_weights_and_log(closing, tmp_path):
    run_python(OLD, "-m", stored.__name__, "save_sb3", tmp_path)
    run, path, log = stored.sb3_run(), tmp_path / "run.zip", tmp_path / "log.csv"
    model = run.resume(path, closing(run.bridge(clients=1, episode_log=log)))
    assert 0 < model.num_timesteps < run.total
    assert (run.learn(model, path), log.read_text()) == run.in_process()


def test_a_released_order_file_gives_the_same_batches(tmp_path):
    run_python(OLD, "-m", stored.__name__, "save_order", tmp_path)
    recorded = pickle.loads((tmp_path / "batches.pickle").read_bytes())
    assert_same(stored.batches(follow_order=tmp_path / "order.txt"), recorded)


def breaks(old, new):
    """What a program that uses the `old` surface could trip over in the `new` one."""
    found = [f"{name} is gone" for name in old.keys() - new.keys()]
    for name in old.keys() & new.keys():
        before, now = old[name] or [], new[name] or []
        for place, (argument, kind, default) in enumerate(before):
            candidates = now if kind.endswith(("KEYWORD_ONLY", "VAR_KEYWORD")) else now[place:][:1]
            if not any(_takes(each, argument, kind, default) for each in candidates):
                found.append(f"{name} has changed its argument {argument}")
        known = {argument for argument, *_ in before}
        for argument, kind, default in now if before else ():
            if argument not in known and default is None and not kind.startswith("VAR"):
                found.append(f"{name} needs a new argument {argument}")
    return sorted(found)


def _takes(candidate, argument, kind, default):
    if kind.startswith("VAR"):
        return candidate[1] == kind
    kinds = (kind, "POSITIONAL_OR_KEYWORD") if kind == "KEYWORD_ONLY" else (kind,)
    return candidate[0] == argument and candidate[1] in kinds and default in (None, candidate[2])


# No program that follows the manual can tell these: the default means the same address, and only
# the server makes a launcher's plan.
HARMLESS = [
    "stepwire.Client.__init__ has changed its argument connect",
    "stepwire.launch.LaunchSpec.__init__ has changed its argument first_slots",
    "stepwire.launch.LaunchSpec.__init__ has changed its argument own_tokens",
    "stepwire.run_client has changed its argument connect",
]


def test_every_released_name_argument_and_flag_is_still_there():
    old, new = (json.loads(run_python(each, "-m", "tests.heavy.surface")) for each in (OLD, NEW))
    assert {"stepwire client --stay", "stepwire.BridgeServer.step_chunk"} <= old.keys()
    assert breaks(old, new) == HARMLESS

    step, changed = "stepwire.BridgeServer.step", dict(new)
    changed[step] = [*new[step][:2], ["slots", "POSITIONAL_OR_KEYWORD", None], *new[step][2:]]
    del changed["stepwire client --stay"]
    assert len(breaks(old, changed)) == 4 + len(HARMLESS)


def test_every_released_server_option_is_taken_with_its_default():
    source = ast.parse((RELEASE / "src/stepwire/server/_options.py").read_text())
    (options,) = [node for node in source.body if getattr(node, "name", "") == "Options"]
    names = [node.target.id for node in options.body if isinstance(node, ast.AnnAssign)]
    names = [name for name in names if name not in ("addresses", "counts_envs")]  # not options
    script = (
        "import os, sys; del os.environ['STEPWIRE_TOKEN']; "
        "from stepwire.server._options import Options; options = Options(1); "
        "print({name: getattr(options, name) for name in sys.argv[1:]})"
    )
    old = ast.literal_eval(run_python(OLD, "-c", script, *names))
    new = parse_options(num_envs=1)
    changed = {name for name in names if old[name] != new[name]}
    assert changed == {"replay_from"}  # as the changelog says
    BridgeServer(**{**old, "port": 0}).close()


def test_the_released_readme_s_first_example_runs(spawn, tmp_path):
    example = re.search(r"(?s)```python\n(.*?)```", (RELEASE / "README.md").read_text())[1]
    trainer = spawn(NEW, "-c", example, cwd=tmp_path)
    assert trainer.wait(300) == 0, trainer.stdout.read()
    assert len(log_rows(tmp_path / "episodes.csv")) == 4 * (4096 // 4 // 200)  # whole episodes
