"""An episode as a conversation: its tokens, the chat template, and sampling the replies."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stepwire._errors import Unsupported

Message = dict[str, Any]
_Reply = tuple[list[int], list[float]]  # its tokens, and under vLLM their log-probabilities

# Stand-ins for a reply and an observation, which show what a chat template puts around them.
_REPLY, _OBSERVATION = "\ue000reply\ue000", "\ue000observation\ue000"


@dataclass
class Dialogue:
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


class Chat:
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

    def reply(self, episodes: list[Dialogue]) -> None:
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

    def observe(self, episode: Dialogue, observation: str) -> bool:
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
