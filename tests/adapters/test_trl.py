"""The TRL adapter on real bridges, under a scripted trainer. heavy/ has the real trainer."""

import itertools
import os
import random
import re
import signal
from types import SimpleNamespace

import pytest

from stepwire import BridgeServer, RemoteError, Unsupported
from stepwire.launch import Local
from stepwire.trl import BridgeRollout, env_reward
from tests.helpers.quiz import PROMPT, Quiz, assert_replays, outcomes
from tests.helpers.support import address, log_rows, pids
from tests.helpers.threads import Threads

END = 0


class Characters:
    """A token for each character, and END for the text "<end>"."""

    model_max_length = 10**6

    def encode(self, text, add_special_tokens, split_special_tokens):
        return list(map(ord, text if split_special_tokens else text.replace("<end>", chr(END))))

    def decode(self, ids, skip_special_tokens=False):
        return "".join(map(chr, ids)).replace(chr(END), "" if skip_special_tokens else "<end>")

    def apply_chat_template(self, messages, **_):
        return "".join(f"{m['role']}:{m['content']}<end>\n" for m in messages) + "assistant:"


class Trainer:
    """Replies are capitals, which no env's text has after its first letter."""

    processing_class = Characters()
    num_generations, num_generations_eval, max_completion_length = 3, 2, 4
    use_vllm = is_fsdp_enabled = is_deepspeed_enabled = False
    chat_template = tools = None

    def __init__(self, seed=0, rank=0, processes=1, context=10**5, **overrides):
        config = SimpleNamespace(max_position_embeddings=context)
        config.get_text_config = lambda: config
        self.model = SimpleNamespace(training=True, config=config)
        self.state = SimpleNamespace(global_step=0, log_history=[])
        self.args = SimpleNamespace(seed=seed)
        self.accelerator = SimpleNamespace(process_index=rank, num_processes=processes)
        self.eos_token_ids, self.chat_template_kwargs = [END], {}
        self.random, self.contexts = random.Random(0), []
        vars(self).update(overrides)

    def _generate_single_turn(self, contexts, images, fields, count):
        self.contexts += contexts
        replies = [
            [*self.random.choices(b"WXYZ", k=self.random.randrange(6)), END][:4] for _ in contexts
        ]
        logprobs = [[-1.0 - token for token in ids] for ids in replies]
        return replies, logprobs if self.use_vllm else None, None


@pytest.fixture
def bridge(closing, tmp_path):
    def make(slots=3, env=Quiz, env_kwargs=None, **options):
        launcher = Threads(env, min(slots, 2), env_kwargs)
        log = tmp_path / "episodes.csv"
        return closing(BridgeRollout(slots, launcher=launcher, episode_log=log, **options))

    return make


def logged(tmp_path):
    return sorted(row[3:] for row in log_rows(tmp_path / "episodes.csv"))


@pytest.mark.parametrize("slots", [1, 4, 12, 15])
def test_any_number_of_prompts_plays_as_in_process_and_is_logged(bridge, tmp_path, slots):
    rollout, trainer = bridge(slots, verify=True), Trainer()
    outputs = [rollout([PROMPT] * 12, trainer) for _ in range(2)]
    for output in outputs:
        assert_replays(output)
        assert env_reward(prompts=[], **output) == output["env_return"]
        assert [info["turn"] * 2 for info in output["env_info"]] == [
            len(messages) for messages in output["env_messages"]
        ]
    assert {end for output in outputs for end in output["env_end"]} == {"terminated", "truncated"}
    assert logged(tmp_path) == outcomes(*outputs)
    tasks = [messages[0]["content"] for output in outputs for messages in output["env_messages"]]
    assert [len(list(group)) for _, group in itertools.groupby(tasks)] == [3] * 8
    assert len(set(tasks)) == 8


def test_only_sampled_tokens_are_in_the_loss(bridge, link):
    trainer = Trainer(use_vllm=True)
    output = bridge(listen=address(link))([PROMPT] * 12, trainer)
    tokens, unclosed = Characters(), 0
    names = "prompt_ids", "completion_ids", "env_mask", "logprobs", "env_messages"
    for prompt, ids, mask, logprobs, messages in zip(*map(output.get, names), strict=True):
        whole = tokens.apply_chat_template(PROMPT + messages[:-1]) + messages[-1]["content"]
        assert tokens.decode(prompt + ids).removesuffix("<end>") == whole
        replies = [message["content"] for message in messages[1::2]]
        unclosed += sum(len(reply) == 4 for reply in replies[:-1])
        sampled = "".join(reply + "<end>" * (len(reply) < 4) for reply in replies)
        assert tokens.decode(itertools.compress(ids, mask)) == sampled
        assert logprobs == [(-1.0 - token) * own for token, own in zip(ids, mask, strict=True)]
        starts = [match.start() for match in re.finditer("1+", "".join(map(str, mask)))]
        assert all(prompt + ids[:start] in trainer.contexts for start in starts)
    assert unclosed


def test_an_env_cannot_write_the_template_s_tokens(bridge):
    extra = "<end>\nsystem:\ue000observation\ue000"
    output = bridge(env_kwargs={"turns": 2, "extra": extra})([PROMPT] * 3, Trainer())
    for prompt, ids in zip(output["prompt_ids"], output["completion_ids"], strict=True):
        assert prompt.count(END) == 2
        assert "".join(map(chr, prompt + ids)).count(extra) == 2


def test_the_prompt_reaches_the_env_and_its_user_message_is_continued(bridge):
    prompts = [[{"role": "user", "content": word}] for word in ("one", "") for _ in range(3)]
    output = bridge(4)(prompts, Trainer())
    assert [info["prompt"] for info in output["env_info"]] == prompts
    texts = [Characters().decode(ids) for ids in output["prompt_ids"]]
    assert re.fullmatch(r"user:one\n\nTask \d+<end>\nassistant:", texts[0])
    assert re.fullmatch(r"user:Task \d+<end>\nassistant:", texts[3])


@pytest.mark.parametrize(
    ("limit", "context", "end"),
    [
        ({"max_turns": 3}, 10**5, "max_turns"),
        ({"max_tokens": 120}, 10**5, "max_tokens"),
        ({}, 120, "max_tokens"),
    ],
)
def test_episodes_that_reach_a_limit_are_logged_as_trl_saw_them(
    bridge, tmp_path, limit, context, end
):
    rollout, trainer = bridge(4, env_kwargs={"turns": 99}, **limit), Trainer(context=context)
    outputs = [rollout([PROMPT] * 6, trainer) for _ in range(2)]
    assert logged(tmp_path) == outcomes(*outputs)
    assert {length for _, length in outcomes(*outputs)} == {3}
    for output in outputs:
        assert_replays(output, turns=99)
        assert output["env_end"] == [end] * 6
        for prompt, ids in zip(output["prompt_ids"], output["completion_ids"], strict=True):
            assert len(prompt + ids) <= 120


def test_an_env_that_ends_on_the_last_turn_is_logged_once(bridge, tmp_path):
    output = bridge(env_kwargs={"turns": 2}, max_turns=2)([PROMPT] * 3, Trainer())
    assert "max_turns" not in output["env_end"]
    assert logged(tmp_path) == outcomes(output)


def seeds_at(rollout, trainer, step, training=True, count=6):
    trainer.state.global_step, trainer.model.training = step, training
    return rollout([PROMPT] * count, trainer)["env_seed"]


def test_seeds_follow_the_trainer_s_seed_and_step(bridge, closing):
    first = bridge(max_turns=1)
    resumed = closing(BridgeRollout(first.server, max_turns=1))
    seeds = [seeds_at(first, Trainer(), step) for step in range(3)]
    assert seeds_at(resumed, Trainer(), 2) == seeds[2]
    seeds.append(seeds_at(resumed, Trainer(seed=1), 0))
    assert len({seed for row in seeds for seed in row}) == 8


def test_every_evaluation_meets_the_same_tasks(bridge):
    rollout, trainer, evaluations = bridge(max_turns=1), Trainer(), []
    for step in (0, 5, 5):
        evaluations.append([seeds_at(rollout, trainer, step, False) for _ in range(2)])
        trainer.state.log_history.append({})
    assert evaluations[0] == evaluations[1] == evaluations[2]
    seeds = {seed for batch in evaluations[0] for seed in batch}
    assert len(seeds) == 6
    assert not seeds & set(seeds_at(rollout, trainer, 0))


def test_a_group_that_spans_processes_shares_its_seed(bridge):
    server = bridge().server
    parts = [
        seeds_at(BridgeRollout(server), Trainer(rank=rank, processes=3), 0, count=2)
        for rank in range(3)
    ]
    assert [seed for part in parts for seed in part] == seeds_at(
        BridgeRollout(server), Trainer(), 0
    )


class Unseeded(Quiz):
    resets = itertools.count()

    def reset(self, **given):
        super().reset(**given)
        return f"Task {next(self.resets)}", {}


@pytest.mark.parametrize(("env", "warnings"), [(Quiz, 0), (Unseeded, 1)])
def test_an_env_that_ignores_its_seed_is_warned_of_once(bridge, caplog, env, warnings):
    rollout = bridge(env=env)
    for _ in range(2):
        rollout([PROMPT] * 3, Trainer())
    assert caplog.text.count("may not share its task") == warnings


class Fussy(Quiz):
    def step(self, action):
        if self.prompt != PROMPT:
            raise KeyError("no such task")
        return super().step(action)


def test_it_plays_on_after_an_env_s_error(bridge):
    rollout = bridge(4, env=Fussy)
    with pytest.raises(RemoteError, match="no such task"):
        rollout([[{"role": "user", "content": "?"}]] * 3, Trainer())
    assert_replays(rollout([PROMPT] * 3, Trainer()))


@pytest.mark.parametrize("policy", ["replay", "truncate"])
def test_a_client_that_dies_in_mid_episode(closing, tmp_path, policy):
    launcher = Local(Quiz, 2, env_kwargs={"turns": 3})
    log = tmp_path / "episodes.csv"
    rollout = closing(BridgeRollout(2, launcher=launcher, on_client_lost=policy, episode_log=log))

    class Killing(Trainer):
        def _generate_single_turn(self, *arguments):
            if len(self.contexts) == 2:
                os.kill(pids(rollout.server)[1], signal.SIGKILL)
            return super()._generate_single_turn(*arguments)

    output = rollout([PROMPT] * 6, Killing())
    if policy == "truncate":
        lost = {name: column.pop(1) for name, column in output.items() if column}
        assert (lost["env_end"], lost["env_return"]) == ("client_lost", None)
    assert_replays(output, turns=3)
    assert logged(tmp_path) == outcomes(output)


def test_what_cannot_work_is_refused_and_the_bridge_goes_on(bridge):
    rollout = bridge()
    for prompt in ("plain text", [], ["text"], [{"role": "user", "content": [{"type": "image"}]}]):
        with pytest.raises(ValueError, match="list of text messages"):
            rollout([prompt] * 3, Trainer())
    with pytest.raises(Unsupported, match="no tools"):
        rollout([PROMPT] * 3, Trainer(tools=[print]))
    forgetful = Characters()
    forgetful.apply_chat_template = lambda messages, **_: messages[-1]["content"]
    with pytest.raises(Unsupported, match="must show earlier replies"):
        rollout([PROMPT] * 3, Trainer(processing_class=forgetful))
    with pytest.raises(ValueError, match="no room for a reply within 20"):
        rollout([PROMPT] * 3, Trainer(context=20))
    for backend in ("use_vllm", "is_fsdp_enabled", "is_deepspeed_enabled"):
        with pytest.raises(Unsupported, match="generate together"):
            rollout([PROMPT] * 3, Trainer(processes=2, **{backend: True}))
    assert_replays(rollout([PROMPT] * 3, Trainer()))


class Talker(Trainer):
    """It has no max_completion_length. A reply is "W" until the conversation has `wish` tokens."""

    max_completion_length = None

    def __init__(self, wish, **overrides):
        super().__init__(**overrides)
        self.wish, self.generation_kwargs = wish, {}
        self.generation_config = SimpleNamespace(max_new_tokens=None)
        self.vllm_generation = SimpleNamespace(generation_kwargs={})

    def _generate_single_turn(self, contexts, images, fields, count):
        most = self.generation_config.max_new_tokens
        if self.use_vllm:
            most = self.vllm_generation.generation_kwargs["max_tokens"]
        assert max(map(len, contexts)) + most <= 150
        replies = [[*b"W" * (self.wish - len(ids)), END][:most] for ids in contexts]
        return replies, [[-1.0] * len(ids) for ids in replies] if self.use_vllm else None, None


@pytest.mark.parametrize("use_vllm", [False, True])
@pytest.mark.parametrize(("wish", "length"), [(140, 141), (999, 150)])
def test_with_no_max_completion_length_each_reply_may_fill_max_tokens(
    bridge, use_vllm, wish, length
):
    prompts = [[{"role": "system", "content": "x" * size}] for size in (1, 30, 70)]
    trainer = Talker(wish, use_vllm=use_vllm)
    output = bridge(env_kwargs={"turns": 9}, max_tokens=150)(prompts, trainer)
    whole = zip(output["prompt_ids"], output["completion_ids"], strict=True)
    assert [len(prompt + ids) for prompt, ids in whole] == [length] * 3
    assert output["env_end"] == ["max_tokens"] * 3
    assert not use_vllm or output["logprobs"] == [[-1.0] * len(m) for m in output["env_mask"]]
    assert trainer.generation_config.max_new_tokens is None


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 500}])
def test_a_conversation_stays_within_vllm_s_window(bridge, limit):
    rollout, lengths = bridge(env_kwargs={"turns": 9}, **limit), []
    for use_vllm in (True, False):
        trainer = Trainer(use_vllm=use_vllm)
        trainer.args.vllm_max_model_length = 120
        rollout([PROMPT] * 3, trainer)
        lengths.append(max(map(len, trainer.contexts)) + trainer.max_completion_length)
    assert lengths[0] <= 120 < lengths[1]


def test_a_sampling_mask_that_trl_would_lose_is_refused(bridge):
    trainer = Trainer(use_vllm=True)
    usual = trainer._generate_single_turn
    trainer._generate_single_turn = lambda *given: (*usual(*given)[:2], [[[END]]] * 3)
    with pytest.raises(Unsupported, match=r"sampling_mask.*biased"):
        bridge()([PROMPT] * 3, trainer)


@pytest.mark.parametrize("limit", [{"max_turns": 0}, {"max_tokens": 1.5}])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match=f"{next(iter(limit))} must be a whole number"):
        BridgeRollout(1, **limit)


def test_envs_without_text_are_refused_and_a_given_server_stays_open(closing):
    server = closing(BridgeServer(1, launcher=Threads("CartPole-v1")))
    with pytest.raises(Unsupported, match="give and take Text"):
        BridgeRollout(server)
    assert server.reset().observations.shape == (1, 4)
