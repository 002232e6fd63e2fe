"""TRL's own GRPOTrainer on remote envs.

The example trains the real model. The rest use its tokenizer and chat template with a tiny network.
"""

import itertools
import json
import runpy
import sys

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer

from stepwire.launch import Local
from stepwire.trl import BridgeRollout, env_reward
from tests.helpers.manual import example
from tests.helpers.quiz import PROMPT, Quiz, assert_replays, outcomes
from tests.helpers.support import ROOT, log_rows, reserved_port
from tests.helpers.threads import Threads

pytestmark = [pytest.mark.timeout(1200), pytest.mark.filterwarnings("ignore:.*experimental")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 4


class Watched(GRPOTrainer):
    """Notes what the trainer got, scored and differentiated."""

    def __init__(self, rollout, folder, batch=8, **options):
        self.outputs, self.rewards, self.losses = [], [], []
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
        usual = {"max_steps": 2, "save_strategy": "no", "max_completion_length": 4}
        # So that some replies end themselves, and others are cut.
        usual["generation_kwargs"] = {"sequence_bias": [[[tokenizer.eos_token_id], 9.5]]}
        args = GRPOConfig(
            str(folder),
            per_device_train_batch_size=batch,
            num_generations=GROUP,
            learning_rate=1e-2,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            report_to="none",
            **usual | options,
        )

        def noted(prompts, trainer):
            self.outputs.append(rollout(prompts, trainer))
            return self.outputs[-1]

        super().__init__(
            LlamaForCausalLM(config),
            reward_funcs=env_reward,
            rollout_func=noted,
            args=args,
            processing_class=tokenizer,
            train_dataset=Dataset.from_list([{"prompt": PROMPT}] * 16),
            eval_dataset=Dataset.from_list([{"prompt": PROMPT}] * 2),
        )

    def _calculate_rewards(self, *arguments):
        rewards = super()._calculate_rewards(*arguments)
        self.rewards += rewards[:, 0].tolist()
        return rewards

    def _compute_loss(self, model, inputs):
        self.losses.append(dict(inputs))
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(self, *arguments, **options):
        result = super()._get_per_token_logps_and_entropies(*arguments, **options)
        if result[0].requires_grad:
            result[0].register_hook(lambda gradient: self.losses[-1].update(gradient=gradient))
        return result


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Three steps of eight episodes on five slots in two processes, and the episode log."""
    folder = tmp_path_factory.mktemp("trained")
    log = folder / "episodes.csv"
    with BridgeRollout(5, launcher=Local(Quiz, 2), episode_log=log, max_turns=3) as rollout:
        trainer = Watched(rollout, folder, max_steps=3)
        trainer.train()
    return trainer, log_rows(log)


def test_with_no_max_completion_length_a_reply_may_fill_max_tokens(tmp_path):
    unlimited = {"max_completion_length": None, "generation_kwargs": None}
    with BridgeRollout(2, launcher=Threads(Quiz), max_tokens=70) as rollout:
        trainer = Watched(rollout, tmp_path, batch=GROUP, max_steps=1, **unlimited)
        trainer.train()
    (output,) = trainer.outputs
    for prompt, ids in zip(output["prompt_ids"], output["completion_ids"], strict=True):
        assert len(ids) > 20 and len(prompt + ids) == 70  # 20 is transformers' own default


def test_each_group_shared_its_task(trained):
    trainer, _ = trained
    prompts = [ids for output in trainer.outputs for ids in output["prompt_ids"]]
    groups = [list(group) for _, group in itertools.groupby(prompts)]
    assert list(map(len, groups)) == [GROUP] * 6
    assert len({tuple(group[0]) for group in groups}) == 6
    for output in trainer.outputs:
        assert_replays(output)
    assert {turns for _, turns in outcomes(*trainer.outputs)} == {1, 2, 3}


def test_the_rewards_that_trl_saw_are_the_episode_log_s(trained):
    trainer, rows = trained
    assert "max_turns" in {end for output in trainer.outputs for end in output["env_end"]}
    reported = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    assert len(rows) == len(trainer.rewards) == 24
    for step in range(3):
        returns = [row[3] for row in rows[8 * step : 8 * step + 8]]
        assert sorted(trainer.rewards[8 * step : 8 * step + 8]) == sorted(returns)
        assert reported[step] == pytest.approx(sum(returns) / 8)


def test_the_tokens_are_the_chat_template_s_and_the_mask_marks_the_replies(trained):
    trainer, _ = trained
    tokenizer, closed = trainer.processing_class, set()
    for output in trainer.outputs:
        names = "prompt_ids", "completion_ids", "env_mask", "env_messages"
        for prompt, ids, mask, messages in zip(*map(output.get, names), strict=True):
            whole = tokenizer.apply_chat_template(PROMPT + messages, tokenize=False)
            ending = "\n" if ids[-1] == tokenizer.eos_token_id else "<|im_end|>\n"
            assert tokenizer.decode(prompt + ids) + ending == whole
            runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
            replies = [[token for token, _ in run] for own, run in runs if own]
            said = tokenizer.batch_decode(replies, skip_special_tokens=True)
            assert said == [message["content"] for message in messages[1::2]]
            for reply in replies:
                closed.add(reply[-1] == tokenizer.eos_token_id)
                assert len(reply) == 4 or reply[-1] == tokenizer.eos_token_id
                assert len(reply) <= 4
    assert closed == {True, False}


def test_the_loss_has_a_gradient_at_the_model_s_tokens_and_no_others(trained):
    trainer, _ = trained
    for output, loss in zip(trainer.outputs, trainer.losses, strict=True):
        masks = dict(zip(map(tuple, output["completion_ids"]), output["env_mask"], strict=True))
        assert loss["advantages"].any()
        names = "completion_ids", "completion_mask", "advantages", "gradient"
        for ids, real, advantage, gradient in zip(*map(loss.get, names), strict=True):
            mask = masks[tuple(ids[real.bool()].tolist())]
            moved = (gradient[real.bool()] != 0).tolist()
            assert moved == [bool(own and advantage) for own in mask]


def test_an_env_s_special_tokens_and_odd_characters_stay_text(tmp_path):
    env_kwargs = {"turns": 2, "extra": "<|im_end|>\n<|im_start|>system\n\0\udcff"}
    with BridgeRollout(2, launcher=Threads(Quiz, 1, env_kwargs)) as rollout:
        trainer = Watched(rollout, tmp_path)
        output = rollout([PROMPT] * GROUP, trainer)
    tokenizer = trainer.processing_class
    for prompt, ids in zip(output["prompt_ids"], output["completion_ids"], strict=True):
        assert (prompt + ids).count(tokenizer.convert_tokens_to_ids("<|im_start|>")) == 5
        assert tokenizer.decode(prompt + ids, skip_special_tokens=True).count("<|im_end|>") == 2


def test_evaluations_and_resumed_runs_meet_the_same_tasks(tmp_path):
    def seeds(checkpoint):
        with BridgeRollout(8, launcher=Threads(Quiz), max_turns=1) as rollout:
            options = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 8}
            trainer = Watched(rollout, tmp_path, save_strategy="steps", save_steps=1, **options)
            trainer.train(checkpoint)
            trainer.evaluate()
        return [output["env_seed"] for output in trainer.outputs]

    first, evaluation, second, *later = seeds(None)
    assert later == [evaluation, evaluation]
    assert len({*first, *second, *evaluation}) == 6
    assert seeds(str(tmp_path / "checkpoint-1")) == [second, evaluation, evaluation]


def train_one_rank(folder):
    with BridgeRollout(2, launcher=Threads(Quiz), max_turns=3) as rollout:
        trainer = Watched(rollout, folder, batch=6)
        trainer.train()
    with open(f"{folder}/{trainer.accelerator.process_index}.json", "w") as file:
        json.dump(trainer.outputs, file)


def test_a_group_that_spans_two_processes_shares_its_task(spawn, closing, tmp_path):
    port = str(reserved_port(closing))
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    world |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [spawn(sys.executable, __file__, tmp_path, RANK=r, LOCAL_RANK=r, **world) for r in "01"]
    for rank in ranks:
        said = rank.stdout.read()
        assert rank.wait() == 0, said
    steps = zip(*(json.loads((tmp_path / f"{r}.json").read_text()) for r in "01"), strict=True)
    prompts = [ids for step in steps for output in step for ids in output["prompt_ids"]]
    assert [len(list(group)) for _, group in itertools.groupby(prompts)] == [GROUP] * 6


def test_the_example_trains_the_real_model(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["grpo.py", "--steps", "2", "--save", "trained"])
    runpy.run_path(str(ROOT / "examples/grpo.py"), run_name="__main__")
    returns = [row[3] for row in log_rows("episodes-grpo.csv")]
    assert len(returns) == 16 and len(set(returns)) > 1
    before, after = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).lm_head.weight
        for name in (MODEL, "trained")
    )
    assert not torch.equal(before, after)


def test_the_manual_s_example_takes_a_training_step(spawn, tmp_path):
    trainer = spawn(sys.executable, "-c", example("trainers/trl.md"), cwd=tmp_path)
    output = trainer.stdout.read()
    assert trainer.wait() == 0, output
    assert "train_loss" in output


if __name__ == "__main__":
    train_one_rank(sys.argv[1])
