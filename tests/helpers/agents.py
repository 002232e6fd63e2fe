"""An env with PettingZoo's interface and no import of it, and its in-process slots."""

import copy

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

# By that step, a seed for a Skirmish of four steps in which the relief never comes.
SCOUT_ENDS_AT = {1: 65, 2: 11}


class Skirmish:
    """The scout may end early, and the relief comes late or never. It reuses its arrays."""

    metadata = {"name": "skirmish"}  # noqa: RUF012
    render_mode = "ansi"
    state_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, unlike=False, raises_at=None):
        self.possible_agents = ["captain", "scout", "relief"]
        self.level, self.promotions, self.raises_at = 1.0, 0, raises_at
        self.sizes = {"captain": 2, "scout": 4 if unlike else 2, "relief": 2}
        self.places = {agent: np.zeros(size, np.float32) for agent, size in self.sizes.items()}
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        place = spaces.Box(-np.inf, np.inf, (self.sizes[agent],))
        return spaces.Dict(action_mask=spaces.MultiBinary(self.sizes[agent] + 1), place=place)

    def action_space(self, agent):
        return spaces.Discrete(self.sizes[agent] + 1)

    def promote(self, level):
        self.level, self.promotions = level, self.promotions + 1
        return self.promotions

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.time, self.agents = 0, ["captain", "scout"]
        self.last, self.scout_ends, self.relief_comes = self.rng.integers([4, 1, 1], 9).tolist()
        for place in self.places.values():
            place[:] = self.rng.normal(size=len(place)) + (options or {}).get("shift", 0)
        infos = {agent: {"name": agent} for agent in self.agents}
        return self._observe(self.agents), infos | {"common": {"time": 0}}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        if self.time == self.raises_at:
            raise RuntimeError("the skirmish is called off")
        for agent, action in actions.items():
            self.places[agent] += self.level * action + self.rng.normal()
        over = self.time == self.last
        there = self.agents + ["relief"] * (self.time == self.relief_comes and not over)
        ends = {a: over or (a == "scout" and self.time == self.scout_ends) for a in there}
        terminations = {a: ends[a] and bool(self.rng.integers(2)) for a in there}
        truncations = {a: ends[a] and not terminations[a] for a in there}
        self.agents = [agent for agent in there if not ends[agent]]
        rewards = {agent: float(self.places[agent].sum()) for agent in there}
        infos = {agent: {"time": self.time} for agent in there}
        infos["captain"]["alive"] = "very"
        observations = self._observe(there) | {"common": self.state()}
        return observations, rewards, terminations, truncations, infos

    def _observe(self, agents):
        return {
            agent: {
                "action_mask": np.int8([1, *(self.places[agent] > 0)]),
                "place": self.places[agent],
            }
            for agent in agents
        }

    def state(self):
        return np.float32([place[0] for place in self.places.values()])

    def render(self):
        return f"time {self.time}"

    def close(self):
        pass


def unlike():
    return Skirmish(unlike=True)


class Shuffled(Skirmish):
    """Its `agents`, and so its dicts, are in another order in each episode."""

    def reset(self, seed=None, options=None):
        observations, infos = super().reset(seed, options)
        self.rng.shuffle(self.agents)
        return observations, infos


class Slots:
    """Envs with agents, in-process and a slot for each agent, written from the documented rules."""

    def __init__(self, make, envs):
        self.envs = [make() for _ in range(envs)]
        self.names = self.envs[0].possible_agents
        self.size = envs * len(self.names)
        self.space = self.envs[0].observation_space(self.names[0])
        self.zeros = next(iter(self._rows(create_empty_array(self.space, 1), 1)))
        self.books = [None] * envs
        self.episodes = []  # (slot, return, length)

    def _rows(self, batch, count):
        if isinstance(batch, dict):
            return [{key: batch[key][row] for key in batch} for row in range(count)]
        return list(batch)

    def batch(self, observations):
        return concatenate(self.space, observations, create_empty_array(self.space, self.size))

    def _shown(self, agent, there, observations, infos):
        if agent not in there:
            return self.zeros, {"alive": False}
        own = {("client_alive" if k == "alive" else k): v for k, v in infos[agent].items()}
        return copy.deepcopy(observations[agent]), {**own, "alive": True}

    def reset_env(self, number, seed=None):
        """An observation and an info for each of its slots."""
        env = self.envs[number]
        observations, infos = env.reset(seed=seed)
        self.books[number] = {a: {"return": 0.0, "length": 0, "end": None} for a in self.names}
        return [self._shown(agent, env.agents, observations, infos) for agent in self.names]

    def reset(self, seed):
        width = len(self.names)
        return [row for n in range(len(self.envs)) for row in self.reset_env(n, seed + n * width)]

    def step_env(self, number, actions):
        """An observation, a reward, both flags and an info for each of its slots."""
        env, books, first = self.envs[number], self.books[number], number * len(self.names)
        acting = list(env.agents)
        chosen = {agent: actions[first + self.names.index(agent)] for agent in acting}
        observations, rewards, terminations, truncations, infos = env.step(chosen)
        there, rows = {*acting, *env.agents}, []
        for slot, agent in enumerate(self.names, first):
            seen, info = self._shown(agent, there, observations, infos)
            book, reward = books[agent], float(rewards[agent]) if agent in there else 0.0
            book["return"] += reward
            book["length"] += agent in acting
            if agent in there and agent not in env.agents:
                book["end"] = seen, bool(terminations[agent]), bool(truncations[agent])
            flags = False, False
            if not env.agents:
                seen, *flags = book["end"] or (seen, True, False)
                if book["length"]:
                    self.episodes.append((slot, round(book["return"], 6), book["length"]))
            rows.append((seen, reward, *flags, info))
        return rows

    def step(self, actions):
        """With same-step resets: rows as `step_env` gives, and the final observations and infos."""
        rows, finals = [], {}
        for number in range(len(self.envs)):
            own = self.step_env(number, actions)
            if not self.envs[number].agents:
                finals |= {slot: (row[0], row[4]) for slot, row in enumerate(own, len(rows))}
                pairs = zip(own, self.reset_env(number), strict=True)
                own = [(seen, *row[1:4], info) for row, (seen, info) in pairs]
            rows += own
        return rows, finals


def in_process_vec_env(make, envs):
    """The same as SB3's VecEnv."""
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

    class SlotsVecEnv(DummyVecEnv):
        def __init__(self):
            self.slots = slots = Slots(make, envs)
            self.envs = slots.envs
            actions = self.envs[0].action_space(slots.names[0])
            VecEnv.__init__(self, slots.size, slots.space, actions)

        def get_attr(self, name, indices=None):
            return [None] * self.num_envs

        def reset(self):
            return self.slots.batch([seen for seen, _ in self.slots.reset(self._seeds[0])])

        def step_wait(self):
            rows, finals = self.slots.step(self.actions)
            seen, rewards, terminated, truncated, infos = zip(*rows, strict=True)
            for slot, (last, _) in finals.items():
                infos[slot]["terminal_observation"] = last
                infos[slot]["TimeLimit.truncated"] = truncated[slot] and not terminated[slot]
            dones = np.array(terminated) | np.array(truncated)
            return self.slots.batch(seen), np.float32(rewards), dones, list(infos)

    return SlotsVecEnv()
