"""A vision policy's path through RLinf's env worker, against the same envs in-process.

Two cameras, a task's text, chunks of 8, groups, no autoreset and video. Then an evaluation of
sparse successes. `make test-rlinf` runs it.
"""

import os
import subprocess
import sys

import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from rlinf.data.embodied_io_struct import convert_trajectories_to_batch
from rlinf.envs.utils import tile_images
from rlinf.utils.utils import preprocess_embodied_batch

from stepwire.rlinf._config import Config
from stepwire.rlinf._seeds import Seeds
from tests.helpers.blocks import CHUNK, Blocks, scripted_chunk
from tests.helpers.support import ROOT, assert_same, log_rows
from tests.helpers.trials import in_process

pytestmark = pytest.mark.timeout(1200)

# The figures of the config in rlinf_vision.py.
SLOTS, GROUP, EPOCHS, CHUNKS, COEFFICIENT = 8, 4, 2, 4, 5.0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    assert os.environ.get("STEPWIRE_ISOLATED"), "run this through tests/heavy/isolated.sh"
    folder = tmp_path_factory.mktemp("vision")
    paths = os.pathsep.join([str(ROOT), str(ROOT / "examples" / "rlinf")])
    command = sys.executable, "-c", "from tests.heavy.rlinf_vision import main; main()"
    subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": paths}, check=True)
    return folder


@pytest.fixture(scope="module")
def saved(folder):
    return torch.load(folder / "rollout.pt", weights_only=False)


@pytest.fixture(scope="module")
def batch(saved):
    """As RLinf's actor has it: `[chunks, epochs * slots, ...]`, with the loss mask."""
    return preprocess_embodied_batch(
        convert_trajectories_to_batch([saved["trajectory"]]),
        rollout_epoch=EPOCHS,
        auto_reset=False,
        ignore_terminations=False,
        reward_type="action_level",
        filter_rewards=False,
        group_size=GROUP,
    )


@pytest.fixture(scope="module")
def episodes():
    """In-process, for each epoch and slot: what was seen around each chunk, and each step's pay."""
    seeds, episodes = Seeds(Config({"group_size": GROUP}, SLOTS, 0, 1), True), []
    for _ in range(EPOCHS):
        for slot, seed in enumerate(seeds.for_reset()):
            env = Blocks()
            seen, paid = [env.reset(seed=seed)[0]], []
            for _ in range(CHUNKS):
                actions = scripted_chunk(*map(seen[-1].get, ("front", "wrist", "task")), slot)
                steps = [env.step(action) for action in actions]
                seen.append(steps[-1][0])
                paid += [step[1] for step in steps]
            episodes.append((seen, np.array(paid)))
        seeds.update()
    return episodes


def test_the_policy_sees_both_cameras_and_the_task(batch, episodes):
    inputs, names = batch["forward_inputs"], {"main_images": "front", "wrist_images": "wrist"}
    for column, (seen, _) in enumerate(episodes):
        for part, name in {**names, "states": "hand"}.items():
            assert_same(inputs[part][:, column].numpy(), np.stack([s[name] for s in seen[:-1]]))
        tasks = [bytes(row.tolist()).decode().strip() for row in inputs["task"][:, column]]
        assert tasks == [each["task"] for each in seen[:-1]]
    assert len({seen[0]["task"] for seen, _ in episodes}) == 2


def test_a_group_shares_its_scene_and_each_epoch_has_new_ones(batch):
    scenes = [image.numpy().tobytes() for image in batch["forward_inputs"]["main_images"][0]]
    assert scenes == [scene for scene in scenes[::GROUP] for _ in range(GROUP)]
    assert len(set(scenes)) == EPOCHS * SLOTS // GROUP


def test_each_sub_step_has_its_own_reward_and_flags(batch, episodes):
    for column, (_, paid) in enumerate(episodes):
        relative = np.diff(COEFFICIENT * paid, prepend=0)
        assert_same(batch["rewards"][:, column].flatten().numpy(), np.float32(relative))
        assert_same(batch["terminations"][1:, column].flatten().numpy(), paid > 0)
        assert batch["truncations"][1:, column].flatten().nonzero().tolist() == [[len(paid) - 1]]


def test_the_learner_s_returns_and_rlinfs_figures_are_the_log_s(folder, saved, batch):
    rows = sorted(log_rows(folder / "episodes.csv"), key=lambda row: (row[2], row[1]))
    returns, lengths = [COEFFICIENT * row[3] for row in rows], [row[4] for row in rows]
    assert set(returns) == {0, COEFFICIENT} and len({length % CHUNK for length in lengths}) > 4
    assert (batch["rewards"] * batch["loss_mask"]).sum(dim=(0, 2)).tolist() == returns
    assert batch["loss_mask"].sum(dim=(0, 2)).tolist() == lengths
    assert saved["train"]["return"].tolist() == returns
    assert saved["train"]["episode_len"].tolist() == lengths
    assert saved["train"]["success_once"].tolist() == [total > 0 for total in returns]


def test_an_evaluation_counts_each_episode_that_ended_once(folder, saved):
    rows = log_rows(folder / "episodes-eval.csv")
    assert len(rows) == 3  # the fourth env never moves
    assert sorted(saved["eval"]["episode_len"].tolist()) == [row[4] for row in rows]
    assert saved["eval"]["success_once"].tolist() == [True] * 3


def test_a_video_has_a_frame_for_the_reset_and_for_each_sub_step(folder, episodes):
    fronts = [seen[0]["front"] for seen, _ in episodes]
    scenes = [tile_images(fronts[epoch * SLOTS :][:SLOTS], nrows=2) for epoch in range(EPOCHS)]
    for epoch in range(EPOCHS):
        frames = imageio.imread(folder / "video" / "train" / "seed_0" / f"{epoch}.mp4")
        assert len(frames) == 1 + CHUNKS * CHUNK
        # The encoding is lossy, so the frames are only far nearer to their own epoch's scenes.
        errors = [np.square(frames.astype(float) - scene).mean() for scene in scenes]
        assert 2 * errors[epoch] < errors[1 - epoch]
    assert len(imageio.imread(folder / "video" / "eval" / "seed_777" / "0.mp4")) == 1 + 3 * CHUNK


@pytest.mark.parametrize("length", [1, 8])
def test_an_evaluation_of_20_trials_on_4_envs_has_the_in_process_figures(saved, length):
    starts, wins = zip(*map(in_process, range(777, 777 + 20)), strict=True)
    assert len(set(starts)) == 20 and 5 < sum(wins) < 15
    for shown, figures in saved["trials"][length]:  # two evaluations
        assert [tuple(row) for row in shown if row[0] == 0] == list(starts)
        assert figures["success_once"].tolist() == list(wins)
