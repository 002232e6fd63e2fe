"""Plays one episode for each of the trainer's prompts, on the slots that are free."""

import logging
from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Text

from stepwire._errors import Unsupported
from stepwire._numbers import check_number
from stepwire._opening import closed_on_failure, open_server
from stepwire._options import AdapterOptions
from stepwire.server import BridgeServer
from stepwire.trl._chat import Chat, Dialogue, Message

if TYPE_CHECKING:
    from typing_extensions import Unpack


log = logging.getLogger("stepwire")


def env_reward(env_return: list[float | None], **_: Any) -> list[float | None]:
    """The entry of `reward_funcs` that gives each episode's return."""
    return env_return


class BridgeRollout:
    """Plays one episode for each prompt. Takes a `BridgeServer` or its options.

    An episode is ended after `max_turns` replies, or when one more could take the conversation
    past `max_tokens` (default: the model's context), or past the trainer's `vllm_max_model_length`.

    With `max_completion_length=None`, a reply may take all the tokens that are left. A
    `max_new_tokens` in `generation_kwargs`, or `max_tokens` there for vLLM, takes its place.
    Each reward has a row in the episode log, in order of finishing, evaluation's included.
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
        chat = Chat(trainer, self._max_tokens)
        episodes = list(map(Dialogue, prompts, self._seeds(len(prompts), trainer)))
        waiting = deque(episodes)
        playing: dict[int, Dialogue] = {}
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

    def _start(self, starting: dict[int, Dialogue], chat: Chat, everywhere: bool) -> None:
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

    def _turn(self, playing: dict[int, Dialogue], chat: Chat) -> None:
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
            server.finish_episodes(cut)

    def _check_groups(self, episodes: list[Dialogue]) -> None:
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
