"""A text env, and the check of a rollout against that env in this process."""

import gymnasium

PROMPT = [{"role": "system", "content": "Play."}]


class Quiz(gymnasium.Env):
    """The seed picks the task. The replies decide the rewards and when it ends, unless `turns`."""

    observation_space = action_space = gymnasium.spaces.Text(100)

    def __init__(self, turns=None, extra=""):
        self.turns, self.extra = turns, extra

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task, self.turn = int(self.np_random.integers(10**9)), 0
        self.prompt = options and options["prompt"]
        return f"Task {self.task}{self.extra}", {}

    def step(self, action):
        self.turn += 1
        score = sum(action.encode())
        over = self.turn == self.turns if self.turns else score % 3 == 0
        info = {"turn": self.turn, "prompt": self.prompt}
        text = f"Turn {self.turn} é{self.extra}"
        return text, (score + self.task) % 16 / 8, over and score % 2 == 0, over, info


def assert_replays(output, **env_kwargs):
    """Each episode is what an in-process env makes of its seed and the model's replies."""
    columns = (output[f"env_{name}"] for name in ("seed", "messages", "return", "end"))
    for seed, messages, total, end in zip(*columns, strict=True):
        env, rewards, terminated, truncated = Quiz(**env_kwargs), [], False, False
        observation, _ = env.reset(seed=seed)
        for shown, reply in zip(messages[::2], messages[1::2], strict=True):
            assert not truncated
            assert shown == {"role": "user", "content": observation}
            assert reply["role"] == "assistant"
            observation, reward, terminated, truncated, _ = env.step(reply["content"])
            rewards.append(reward)
        assert total == sum(rewards)
        if truncated:
            assert end == ("terminated" if terminated else "truncated")
        else:
            assert end in ("max_turns", "max_tokens")


def outcomes(*outputs):
    """The (return, length) of every episode, sorted, to compare with an episode log."""
    return sorted(
        (total, len(messages) // 2)
        for output in outputs
        for total, messages in zip(output["env_return"], output["env_messages"], strict=True)
    )
