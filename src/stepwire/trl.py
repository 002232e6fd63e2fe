"""Remote text envs as the `rollout_func` of TRL's `GRPOTrainer`.

See docs/trainers/trl.md.
"""

import contextlib
import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Text

from stepwire._errors import Unsupported, check_number
from stepwire.server import BridgeServer
from stepwire.server._adapters import (
    AdapterOptions,
    closed_on_failure,
    finish_episodes,
    open_server,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["BridgeRollout", "env_reward"]

log = logging.getLogger("stepwire")

Message = dict[str, Any]
_Reply = tuple[list[int], list[float]]  # its tokens, and under vLLM their log-probabilities

# Stand-ins for a reply and an observation, which show what a chat template puts around them.
_REPLY, _OBSERVATION = "\ue000reply\ue000", "\ue000observation\ue000"


def env_reward(env_return: list[float | None], **_: Any) -> list[float | None]:
    """The entry of `reward_funcs` that gives each episode's return."""
    return env_return


@dataclass
class _Dialogue:
    """One episode. It owns the messages and tokens so far, and how the episode ended."""

    prompt: list[Message]
    seed: int
    messages: list[Message] = field(default_factory=list)
    prompt_ids: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    turns: int = 0
    end: str = ""
    reward: float | None = None
    info: dict[Any, Any] = field(default_factory=dict)

    def add(self, role: str, text: str, ids: list[int], logprobs: list[float] | None) -> None:
        self.messages.append({"role": role, "content": text})
        self.ids += ids
        self.mask += [int(role == "assistant")] * len(ids)
        self.logprobs += logprobs or [0.0] * len(ids)


class BridgeRollout:
    """Plays one episode for each prompt. Takes a `BridgeServer` or its options.

    An episode is ended after `max_turns` replies, or when one more could take the conversation
    past `max_tokens` (default: the model's context), or past the trainer's `vllm_max_model_length`.
    """

    def __init__(
        self,
        server: BridgeServer | int | None = None,
        *,
        max_turns: int | None = None,
        max_tokens: int | None = None,
        **options: "Unpack[AdapterOptions]",
    ) -> None:
        check_number("max_turns", max_turns, 1, whole=True, optional=True)
        check_number("max_tokens", max_tokens, 1, whole=True, optional=True)
        self._max_turns, self._max_tokens = max_turns, max_tokens
        self._moment: tuple[int, ...] = ()
        self._calls = 0
        self._warned = False
        self.server = open_server(server, options, "disabled")
        with closed_on_failure(self.server, server):
            for space in (self.server.observation_space, self.server.action_space):
                if not isinstance(space, Text):
                    raise Unsupported(f"TRL needs envs that give and take Text, not {space}.")
            for feature in ("seed", "mask", "reset_mask"):
                self.server.require(feature, "GRPO's groups share a seed and end at any turn")

    def __enter__(self) -> "BridgeRollout":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.server.close()

    def __call__(self, prompts: list[list[Message]], trainer: Any) -> dict[str, Any]:
        if not all(map(_is_conversation, prompts)):
            raise ValueError(
                "Each of the dataset's prompts must be a list of text messages, such as "
                "[{'role': 'system', 'content': 'Play the game.'}]."
            )
        chat = _Chat(trainer, self._max_tokens)
        episodes = list(map(_Dialogue, prompts, self._seeds(len(prompts), trainer)))
        waiting = deque(episodes)
        playing: dict[int, _Dialogue] = {}
        while waiting or playing:
            free = [slot for slot in range(self.server.num_envs) if slot not in playing]
            if starting := {slot: waiting.popleft() for slot in free[: len(waiting)]}:
                self._start(starting, chat, everywhere=not playing)
            playing = dict(sorted((playing | starting).items()))
            self._turn(playing, chat)
            playing = {slot: episode for slot, episode in playing.items() if not episode.end}
        self._check_groups(episodes)
        return {
            "prompt_ids": [episode.prompt_ids for episode in episodes],
            "completion_ids": [episode.ids for episode in episodes],
            "env_mask": [episode.mask for episode in episodes],
            "logprobs": [episode.logprobs for episode in episodes] if trainer.use_vllm else None,
            "env_return": [episode.reward for episode in episodes],
            "env_seed": [episode.seed for episode in episodes],
            "env_messages": [episode.messages for episode in episodes],
            "env_info": [episode.info for episode in episodes],
            "env_end": [episode.end for episode in episodes],
        }

    def _seeds(self, count: int, trainer: Any) -> list[int]:
        """One for each group. They follow from the trainer's state, so a resumed run has them too.

        Evaluation leaves the step out, and so meets the same tasks every time.
        """
        training, state = int(trainer.model.training), trainer.state
        moment = training, state.global_step, len(state.log_history)
        self._calls = self._calls + 1 if moment == self._moment else 0
        self._moment = moment
        size = trainer.num_generations if training else trainer.num_generations_eval
        first = trainer.accelerator.process_index * count  # a group can span processes
        key = [trainer.args.seed, training, training * state.global_step, self._calls]
        return [
            np.random.SeedSequence([*key, index // size]).generate_state(1).item()
            for index in range(first, first + count)
        ]

    def _start(self, starting: dict[int, _Dialogue], chat: "_Chat", everywhere: bool) -> None:
        slots = range(self.server.num_envs)
        # A run's first reset must cover spare slots too, as must the one after an env's error.
        spare = next(iter(starting.values()))
        tasks = [starting.get(slot, spare) for slot in slots]
        batch = self.server.reset(
            [task.seed for task in tasks],
            [{"prompt": task.prompt} for task in tasks],
            None if everywhere else np.isin(slots, list(starting)),
        )
        for slot, episode in starting.items():
            episode.messages.append({"role": "user", "content": batch.observations[slot]})
            episode.prompt_ids = chat.opening(episode.prompt, batch.observations[slot])

    def _turn(self, playing: dict[int, _Dialogue], chat: "_Chat") -> None:
        server, slots = self.server, range(self.server.num_envs)
        chat.reply(list(playing.values()))
        actions = [playing[s].messages[-1]["content"] if s in playing else "" for s in slots]
        batch = server.step(actions, np.isin(slots, list(playing)), "disabled")
        returns = server.episode_returns
        for slot, episode in playing.items():
            episode.turns += 1
            episode.reward, episode.info = returns.item(slot), batch.infos.get(slot, {})
            if batch.truncated[slot] and slot not in batch.episodes:
                episode.end, episode.reward = "client_lost", None
            elif batch.terminated[slot] or batch.truncated[slot]:
                episode.end = "terminated" if batch.terminated[slot] else "truncated"
            elif episode.turns == self._max_turns:
                episode.end = "max_turns"
            elif not chat.observe(episode, batch.observations[slot]):
                episode.end = "max_tokens"
        if cut := [slot for slot, episode in playing.items() if episode.end.startswith("max_")]:
            finish_episodes(server, cut)

    def _check_groups(self, episodes: list[_Dialogue]) -> None:
        openings = {episode.seed: episode.messages[0] for episode in episodes}
        if not self._warned and any(e.messages[0] != openings[e.seed] for e in episodes):
            self._warned = True
            log.warning(
                "Envs that were reset with one seed gave different observations, so a group may "
                "not share its task. An env should draw its task from self.np_random."
            )


def _is_conversation(prompt: Any) -> bool:
    messages = prompt if isinstance(prompt, list) else []
    texts = [isinstance(each, dict) and isinstance(each.get("content"), str) for each in messages]
    return bool(texts) and all(texts)


@contextlib.contextmanager
def _replies_limited_to(trainer: Any, most: int) -> Iterator[None]:
    """Left to itself, transformers stops after 20 tokens, and vLLM knows nothing of max_tokens."""
    if trainer.use_vllm:
        settings, name = [trainer.vllm_generation.generation_kwargs], "max_tokens"
    else:
        settings = [vars(trainer.generation_config), trainer.generation_kwargs]
        name = "max_new_tokens"
    for each in settings:
        each[name] = most
    try:
        yield
    finally:
        for each in settings:
            each[name] = None


class _Chat:
    """Grows conversations as token ids, so that the loss sees the very ids that were sampled."""

    def __init__(self, trainer: Any, max_tokens: int | None) -> None:
        together = trainer.use_vllm or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if together and trainer.accelerator.num_processes > 1:
            raise Unsupported(
                "Under vLLM, FSDP or DeepSpeed all processes must generate together, but their "
                "episodes end at different turns. Use one process, or plain data parallelism."
            )
        if trainer.tools:  # its own loop would take over, and put the env's tokens in the loss
            raise Unsupported("GRPOTrainer must have no tools. Let the env run them.")
        self._trainer = trainer
        self._tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        config = trainer.model.config.get_text_config()
        context = getattr(config, "max_position_embeddings", self._tokenizer.model_max_length)
        self._max_tokens = max_tokens or context
        if trainer.use_vllm and (window := getattr(trainer.args, "vllm_max_model_length", None)):
            self._max_tokens = min(self._max_tokens, window)
        # The trainer's generation_kwargs take precedence over its max_completion_length.
        self._reply_limit = (getattr(trainer.args, "generation_kwargs", None) or {}).get(
            "max_tokens" if trainer.use_vllm else "max_new_tokens", trainer.max_completion_length
        )
        self._room = self._max_tokens - (self._reply_limit or 1)
        turns = [("user", "?"), ("assistant", _REPLY), ("user", _OBSERVATION)]
        before, self._after = self._frame([{"role": r, "content": c} for r, c in turns])
        _, found, self._between = before.rpartition(_REPLY)
        if not found:
            raise Unsupported("The chat template must show earlier replies and user messages.")

    def opening(self, prompt: list[Message], observation: str) -> list[int]:
        *messages, last = prompt
        if last["role"] == "user":  # many templates refuse two user messages in a row
            gap = "\n\n" if last["content"] and observation else ""
            messages.append({**last, "content": f"{last['content']}{gap}{_OBSERVATION}"})
        else:
            messages += [last, {"role": "user", "content": _OBSERVATION}]
        before, after = self._frame(messages)
        ids = self._encode(before, observation, after)
        if len(ids) > self._room:
            raise ValueError(
                f"The prompt and the env's first observation take {len(ids)} tokens, which leaves "
                f"no room for a reply within {self._max_tokens}. Shorten them, lower "
                "max_completion_length or raise max_tokens."
            )
        return ids

    def reply(self, episodes: list[_Dialogue]) -> None:
        contexts = [episode.prompt_ids + episode.ids for episode in episodes]
        replies = (self._sample if self._reply_limit else self._sample_to_the_end)(contexts)
        for episode, (ids, logprobs) in zip(episodes, replies, strict=True):
            text = self._tokenizer.decode(ids, skip_special_tokens=True)
            episode.add("assistant", text, ids, logprobs)

    def _sample(self, contexts: list[list[int]]) -> list[_Reply]:
        # TRL has no public call that samples with its own settings, on whichever backend it has.
        replies, logprobs, candidates = self._trainer._generate_single_turn(contexts, None, {}, 1)
        if candidates is not None:
            raise Unsupported(
                "With top_p, top_k or min_p, and so with structured outputs, vLLM gives a "
                "sampling_mask that TRL needs for its loss and takes from no rollout_func. The "
                "loss would be biased. Leave those options out, or set "
                "vllm_importance_sampling_correction=False."
            )
        return list(zip(replies, logprobs or [[] for _ in replies], strict=True))

    def _sample_to_the_end(self, contexts: list[list[int]]) -> list[_Reply]:
        """With no limit on a reply, each may take all that is left of `max_tokens`.

        A batch has one limit, which is the least that is left. Replies that it cuts short go on.
        """
        replies: list[_Reply] = [([], []) for _ in contexts]
        going = dict(enumerate(contexts))
        while going:
            most = self._max_tokens - max(map(len, going.values()))
            with _replies_limited_to(self._trainer, most):
                pieces = dict(zip(going, self._sample(list(going.values())), strict=True))
            for index, (ids, logprobs) in pieces.items():
                replies[index][0].extend(ids)
                replies[index][1].extend(logprobs)
                going[index] = going[index] + ids
                cut_short = len(ids) == most and ids[-1] not in self._trainer.eos_token_ids
                if not cut_short or len(going[index]) >= self._max_tokens:
                    del going[index]
        return replies

    def observe(self, episode: _Dialogue, observation: str) -> bool:
        """Add the observation, unless that would leave no room for a reply."""
        ids = self._encode(self._between, observation, self._after)
        if {episode.ids[-1], ids[0]} <= set(self._trainer.eos_token_ids):
            del ids[0]  # the model closed its turn itself
        fits: bool = len(episode.prompt_ids) + len(episode.ids) + len(ids) <= self._room
        if fits:
            episode.add("user", observation, ids, None)
        return fits

    def _frame(self, messages: list[Message]) -> tuple[str, str]:
        """The template's text before and after the observation."""
        text = self._trainer.processing_class.apply_chat_template(
            messages,
            chat_template=self._trainer.chat_template,
            add_generation_prompt=True,
            tokenize=False,
            **self._trainer.chat_template_kwargs,
        )
        before, _, after = text.rpartition(_OBSERVATION)
        return before, after

    def _encode(self, before: str, observation: str, after: str) -> list[int]:
        def encode(text: str, literal: bool = False) -> list[int]:
            options = {"add_special_tokens": False, "split_special_tokens": literal}
            return list(self._tokenizer.encode(text, **options))

        observation = observation.encode(errors="replace").decode()  # tokenizers take no surrogates
        # An env that prints "<|im_end|>" must not close a turn. Otherwise the text is encoded
        # whole, since tokens can span the joints.
        literal = encode(observation, literal=True)
        if literal == encode(observation):
            return encode(before + observation + after)
        return encode(before) + literal + encode(after)
