"""Runs through the C library are the in-process runs. `make test-clients` builds the programs."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from functools import cache, partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO

from benchmarks import c_library
from stepwire import BridgeError, BridgeServer, ClientLost, Diverged
from stepwire.gym import BridgeVectorEnv
from stepwire.launch import Command, Local
from stepwire.sb3 import BridgeVecEnv
from tests.helpers import manual
from tests.helpers.c_programs import BUILD, CAMERA, CORRIDOR, PENDULUM, PROBE, PROBE_32
from tests.helpers.probe import Probe
from tests.helpers.proxy import Proxy
from tests.helpers.support import ROOT, STEPWIRE, address, assert_same, pids, weights

links = pytest.mark.parametrize("link", ["shm", "ws"])
forms = pytest.mark.parametrize("form", ["serve", "poll"])


@pytest.fixture
def probes(spawn):
    """`probes(form, link)` is a server with two probes of two envs each, which must end cleanly."""
    started = []

    def start(form, link, side=4, through=lambda address: address, **options):
        server = BridgeServer(4, listen=address(link), token="\N{KEY}", timeout=60, **options)
        variables = {"STEPWIRE_TOKEN": "\N{KEY}", "STEPWIRE_NUM_ENVS": "2"}
        variables["STEPWIRE_CONNECT"] = through(server.addresses[0])
        run = partial(spawn, *PROBE, form, side, **variables)
        started.append((server, form, [run(STEPWIRE_FIRST_SLOT=slot) for slot in "20"]))
        return server

    yield start
    for server, form, clients in started:
        server.close()
        for client in clients:
            output = client.communicate(timeout=30)[0]
            assert client.returncode == 0, output
            assert form == "serve" or "held 2 tasks at once" in output


same_step = partial(BridgeVectorEnv, autoreset_mode="SameStep")


def local(mode=AutoresetMode.SAME_STEP, side=4):
    return SyncVectorEnv([partial(Probe, side)] * 4, autoreset_mode=mode)


def trajectory(envs, steps, disturb=lambda step: None):
    options = {"start": np.float32([1.5, -2]), "label": "caf\xe9", "unknown": {1: 2}}
    seen = [envs.reset(seed=[0, 3_000_000_000, 2**64 - 1, 7], options=options)]
    envs.action_space.seed(0)
    for step in range(steps):
        disturb(step)
        seen.append(envs.step(envs.action_space.sample()))
        ended = seen[-1][2] | seen[-1][3]
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and ended.any():
            seen.append(envs.reset(options={"reset_mask": ended}))
        if step % 5 == 0:
            seen.append(envs.render())
    return seen


@pytest.mark.parametrize(
    ("command", "link", "lacks"),
    [
        ([*PROBE, "serve"], "shm", []),
        ([*PROBE, "serve"], "ws", []),
        ([*PROBE, "poll"], "shm", []),
        ([*PROBE, "poll"], "ws", []),
        (CAMERA, "shm", []),
        (CORRIDOR, "ws", ["call"]),
    ],
    ids=["serve-shm", "serve-ws", "poll-shm", "poll-ws", "camera", "csharp"],
)
def test_it_passes_every_rule_of_the_check(command, link, lacks):
    line = f"STEPWIRE_NUM_ENVS=3 {shlex.join(command)}"
    words = [*STEPWIRE, "check", "--listen", address(link), "--client", line]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    verdicts = done.stdout.partition("\n\n")[0].splitlines()
    others = {line[15:] for line in verdicts if not line.startswith("passed")}
    assert others - {"agents"} == {"lz4", "fingerprint", "rebuild", "sub_steps", *lacks}


@links
@forms
@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_trajectory_is_the_in_process_one(probes, link, form, mode):
    ours, theirs = (
        BridgeVectorEnv(probes(form, link, verify=True), autoreset_mode=mode),
        local(mode),
    )
    assert ours.single_observation_space == theirs.single_observation_space
    assert ours.single_action_space == theirs.single_action_space
    assert (ours.render_mode, ours.metadata["render_fps"]) == ("rgb_array", 30)
    assert_same(trajectory(ours, 40), trajectory(theirs, 40))


@pytest.mark.skipif(not PROBE_32.exists(), reason="it is built only on Debian 12 for x86-64")
@pytest.mark.parametrize("side", [4, 224])
@links
def test_a_32_bit_client_gives_the_in_process_trajectory(closing, link, side):
    assert PROBE_32.read_bytes()[:5] == b"\x7fELF\x01"  # which is the 32-bit class
    launcher = Command([str(PROBE_32), "serve", str(side)], clients=2)
    ours = closing(same_step(4, listen=address(link), launcher=launcher, verify=True, timeout=60))
    assert_same(trajectory(ours, 40), trajectory(local(side=side), 40))


def test_infos_arrive_after_the_schemas_have_run_out(probes):
    seen = trajectory(local(), 450)
    assert len({key for each in seen if len(each) == 5 for key in each[4] if key[0] == "k"}) > 600
    assert_same(trajectory(same_step(probes("serve", "shm")), 450), seen)


@links
def test_images_and_frames_that_are_larger_than_a_socket_s_buffer_arrive(probes, link):
    ours = same_step(probes("serve", link, side=224, verify=True))
    assert_same(trajectory(ours, 9), trajectory(local(side=224), 9))


def batches(server):
    """What only `BridgeServer` offers: masks, chunks, other dtypes, and envs that break."""
    chance = np.random.default_rng(0)

    def actions(*batch, floats=np.float32, ints=np.int64):
        push, gear = chance.uniform(-1, 1, (*batch, 2)), chance.integers(3, size=batch)
        return {"push": push.astype(floats), "gear": gear.astype(ints)}

    def broken_reset():
        options = [{"fail_at": 2}, {"start": (1, True, np.int8(-3), 4.5)}, {"fail_at": 1}, None]
        return server.reset([1, 2, 3, 4], options)

    seen = [broken_reset()]
    for floats, ints in [
        (np.float64, np.int32),
        (np.float16, np.uint8),
        (np.int16, np.float32),
    ] * 3:
        seen.append(server.step(actions(4, floats=floats, ints=ints), chance.random(4) < 0.7))
    seen += [broken_reset(), server.step_chunk(actions(4, 3), seeds=[5, 6, 7, 8])]
    seen += [server.step_chunk(actions(4, length)) for length in (1, 9, 2)]
    seen.append(server.reset(mask=[False, True, False, False]))
    return [(b.observations, b.rewards, b.terminated, b.truncated, b.infos, b.finals) for b in seen]


@cache
def batches_of_the_python_client():
    with contextlib.closing(
        BridgeServer(4, launcher=Local(Probe, 1), on_env_error="truncate", verify=True)
    ) as server:
        return batches(server)


@links
@forms
def test_masks_chunks_and_contained_errors_are_the_python_clients(probes, link, form):
    right = batches_of_the_python_client()
    assert "the arm broke" in repr(right)
    assert_same(batches(probes(form, link, on_env_error="truncate", verify=True)), right)


@forms
def test_an_envs_error_is_raised_and_the_client_goes_on(probes, form):
    server = probes(form, "shm")
    good = {"push": np.zeros((4, 2), np.float32), "gear": np.zeros(4, int)}
    for options, actions, message in [
        ({"fail_at": 1}, good, "the arm broke"),
        ({"label": "unknown key"}, good, "has no key 'arm'; use 'arm/joints', 'arm/grip', "),
        ({"label": "wrong task"}, good, "stepwire_action: it is not for a reset"),
        ({"label": "bad shape"}, good, "must not be negative"),
        ({"label": "bad text"}, good, "caf\N{REPLACEMENT CHARACTER}"),
        ({"label": 1}, good, "the option 'label' is not text"),
        ({"start": "far"}, good, "the option 'start' is not numbers"),
        (None, good | {"gear": np.array([0, 0, 0, 3])}, "the action 'gear' holds 3, outside"),
        (None, good | {"gear": np.array([0, 0, 0, -1])}, "the action 'gear' holds -1, outside"),
    ]:
        with pytest.raises(BridgeError, match=message) as caught:
            server.reset(0, [None, None, None, options])
            server.step(actions)
        assert "slot 3" in str(caught.value).lower()
    assert_same(trajectory(same_step(server), 3), trajectory(local(), 3))


def test_a_reply_past_the_servers_limit_is_an_error_that_names_it(probes):
    server = probes("serve", "ws", max_message_bytes=20_000)
    server.reset()
    with pytest.raises(BridgeError, match="past the limit of 20000"):
        server.step_chunk({"push": np.zeros((4, 1000, 2)), "gear": np.zeros((4, 1000), int)})
    assert_same(trajectory(same_step(server), 9), trajectory(local(), 9))


def test_a_seed_past_64_bits_is_repeatable(probes):
    seeds = [2**70, 2**70 + 1, 2**70, 0]
    first = probes("serve", "shm").reset(seeds).observations["arm"]["joints"][:, 2]
    assert first[0] == first[2] != first[1]


@links
@forms
def test_it_resumes_after_dropped_links(closing, probes, link, form):
    proxies = []

    def through(target):
        proxies.append(closing(Proxy(target)))
        return proxies[0].address

    envs = same_step(probes(form, link, through=through, verify=True))
    proxies[0].hang_up()
    proxies[0].cuts_left = 12
    assert_same(trajectory(envs, 100), trajectory(local(), 100))
    assert proxies[0].cuts_left == 0
    envs.reset()  # so that both are connected, and hear the stop


def test_it_steps_in_the_table_and_returns_to_it_after_a_dropped_link(closing, spawn):
    seen = {}
    for link in ("ws", "shm"):
        server = closing(BridgeServer(2, listen=address(link), verify=True))
        proxy, sent = closing(Proxy(server.addresses[0], tables=True)), bytearray()
        proxy.change = lambda data, sent=sent: sent.extend(data) or data
        spawn(*CAMERA, STEPWIRE_CONNECT=proxy.address, STEPWIRE_NUM_ENVS="2")
        envs = same_step(server)
        envs.action_space.seed(0)
        seen[link] = [envs.reset(seed=0)]
        for step in range(600):
            if step == 200:
                proxy.hang_up()
            if step == 400:
                sent.clear()
            seen[link].append(envs.step(envs.action_space.sample()))
    assert_same(seen["shm"], seen["ws"])
    assert not any(sent)  # an empty message is four zeros


def test_it_gives_up_a_link_on_which_the_server_is_silent(closing, spawn):
    server = closing(BridgeServer(1, listen=address("ws")))
    proxy = closing(Proxy(server.addresses[0]))
    client = spawn(*PROBE, "serve", STEPWIRE_CONNECT=proxy.address, PROBE_KEEPALIVE="0.1")
    server.reset()
    proxy.silent = True
    assert any("the server has gone silent" in line for line in client.stdout)


@links
def test_its_death_is_noticed_although_it_could_resume(closing, spawn, link):
    server = closing(BridgeServer(1, listen=address(link), timeout=30, reconnect_timeout=600))
    client = spawn(*PROBE, "serve", STEPWIRE_CONNECT=server.addresses[0])
    server.reset()
    client.kill()
    with pytest.raises(ClientLost):
        server.reset()


def test_a_trainers_death_is_noticed_although_its_fork_holds_the_socket(spawn):
    script = """if True:
        import ctypes, os, sys, stepwire
        server = stepwire.BridgeServer(1, listen=sys.argv[1])
        server.reset()
        if ctypes.PyDLL(None).fork() == 0:  # as a C library would, with none of Python's hooks
            os.read(0, 1)
        os._exit(0)
    """
    listen = address("shm")
    client = spawn(*PROBE, "serve", STEPWIRE_CONNECT=listen)
    with subprocess.Popen([sys.executable, "-c", script, listen], stdin=subprocess.PIPE):
        assert any("the trainer's process has ended" in line for line in client.stdout)


def launched(command, link, **options):
    launcher = Command(command, clients=2)
    return BridgeServer(4, listen=address(link), launcher=launcher, verify=True, **options)


@pytest.mark.parametrize(("form", "link"), [("serve", "ws"), ("poll", "shm")])
def test_a_killed_client_is_replayed_with_all_that_it_saved(closing, form, link):
    server = closing(launched([*PROBE, form], link, on_client_lost="replay"))

    def kill(step):
        if step in (11, 27):
            os.kill(pids(server)[step % 3 // 2], signal.SIGKILL)

    assert_same(trajectory(same_step(server), 40, kill), trajectory(local(), 40))


def test_a_client_that_restores_too_little_repeats_its_history_or_stops_the_run(closing):
    def run(**options):
        command = ["env", "PROBE_FORGETS=1", *PROBE, "serve"]
        server = closing(launched(command, "shm", on_client_lost="replay", **options))

        def kill(step):
            if step == 11:
                os.kill(pids(server)[0], signal.SIGKILL)

        return trajectory(same_step(server), 20, kill)

    assert_same(run(), trajectory(local(), 20))
    with pytest.raises(Diverged, match="the observation differs"):
        run(replay_from="episode")


@pytest.mark.parametrize("command", [CAMERA, CORRIDOR], ids=["camera", "csharp"])
def test_an_examples_checkpoint_continues_on_the_other_link(closing, command):
    first, second = (closing(launched(command, link, checkpoints=True)) for link in ("shm", "ws"))

    def play(server):
        return [server.step([1, 1, 0, 1]).observations for _ in range(20)]

    first.reset(5)
    play(first)
    second.load_state_dict(first.state_dict())
    assert_same(play(second), play(first))


@cache
def train(link, kills=(), seed=0):
    """PPO's weights, and how many processes served it."""
    server, served = launched(PENDULUM, link, on_client_lost="replay"), set()

    def on_step(variables, _):
        step = variables["self"].num_timesteps // 4
        served.update(pids(server))
        if step in kills:
            os.kill(pids(server)[step % 2], signal.SIGKILL)
        return True

    with contextlib.closing(BridgeVecEnv(server)) as envs:
        model = PPO(
            "MlpPolicy", envs, n_steps=128, batch_size=256, n_epochs=2, seed=0, device="cpu"
        )
        envs.seed(seed)
        return weights(model.learn(2048, on_step)), len(served)


@links
def test_ppo_ends_with_the_same_weights_after_three_sigkills(link):
    # In a first episode, at its end, and in one that began without a seed.
    assert train(link, kills=(37, 200, 451)) == (train("shm")[0], 5)


def test_the_weights_would_show_other_episodes():
    assert train("shm", seed=1)[0] != train("shm")[0]


def test_the_camera_example_is_under_60_lines():
    assert len((ROOT / "clients/c/examples/camera.c").read_text().splitlines()) < 60


# What the manual's loop leaves to the engine, written with the handlers of its first example.
ENGINE = """
#define MAX_ENVS 4
#define reset(task) reset(task, envs)
#define apply_action(task) step(task, envs)
#define observe(task) (void)0
#define advance_physics() (void)0
#define draw_window() (void)0
"""


@forms
def test_the_manuals_example_runs(tmp_path, form):
    page, run = "envs/c-library.md", partial(subprocess.run, check=True, cwd=tmp_path, text=True)
    source, loop = manual.blocks(page, "c")
    if form == "poll":
        before, after = source.split("const int status = stepwire_serve(client, &handlers, envs);")
        source = before + ENGINE + loop + after
    (tmp_path / "walk.c").write_text(source)
    (tmp_path / "clients").symlink_to(ROOT / "clients")
    for line in manual.blocks(page, "sh")[0].splitlines()[2:]:  # the library is built already
        run(line, shell=True, env=os.environ | {"HOME": str(tmp_path)})
    script = manual.example(page).replace("shm://walk", address("shm"))
    printed = run([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout
    assert printed.startswith("[") and f"# {printed}" in script


def test_the_benchmarks_env_is_the_python_one(closing):
    ours = closing(c_library.c_library(str(BUILD / "near_free"), 1))
    theirs = closing(c_library.bridge(c_library.ENVS["17 floats"], "shm", 1))
    for _ in range(1001):
        (seen, *outcome, _), (right, *due, _) = ours.step(), theirs.step()
        assert_same([seen.shape, seen.dtype, *outcome], [right.shape, right.dtype, *due])
