"""Train a chat model with TRL's GRPO on a three-turn game that runs in other processes.

    python examples/grpo.py [--model NAME] [--steps N]

With --listen ADDRESS it starts no clients and waits for yours, which need no torch:

    cd examples && stepwire client grpo:Recall --num-envs 8 --connect ADDRESS
"""

import argparse
import re
from typing import Any

import gymnasium

from stepwire.launch import Local
from stepwire.trl import BridgeRollout, env_reward

WORDS = ["apple", "river", "tiger", "cloud", "piano", "lemon", "horse", "window", "garden", "robot"]


class Recall(gymnasium.Env[str, str]):
    """Repeat two words, then recall the first.

    A reply with the right word earns 1 divided by its number of words. Any other ends the game.
    """

    observation_space = action_space = gymnasium.spaces.Text(1000, min_length=0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        first, second = self.np_random.choice(WORDS, 2, replace=False).tolist()
        self.questions = [
            (f"Repeat this word: {first}", first),
            (f"Repeat this word: {second}", second),
            ("Which word came first?", first),
        ]
        return self.questions[0][0], {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        _, answer = self.questions.pop(0)
        said = re.findall(r"\w+", action.lower())
        right = set(said) & set(WORDS) == {answer}
        over = not right or not self.questions
        return "" if over else self.questions[0][0], right / max(len(said), 1), over, False, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--listen", help="wait here for clients with 8 envs in all")
    parser.add_argument("--episode-log", default="episodes-grpo.csv")
    parser.add_argument("--save", metavar="FOLDER", help="where to keep the trained model")
    args = parser.parse_args()

    # Imported here, so that a client can import the env without them.
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        output_dir="runs/grpo",
        max_steps=args.steps,
        per_device_train_batch_size=8,
        num_generations=4,  # so a step has two tasks, each played four times
        max_completion_length=8,  # of each reply
        learning_rate=1e-5,
        seed=args.seed,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    # The envs make the tasks, so every row is the same.
    rows = [{"prompt": [{"role": "system", "content": "Answer with one word."}]}] * 64
    clients = {"listen": args.listen} if args.listen else {"launcher": Local(Recall, clients=2)}
    with BridgeRollout(num_envs=8, episode_log=args.episode_log, **clients) as rollout:
        trainer = GRPOTrainer(
            args.model,
            reward_funcs=env_reward,
            rollout_func=rollout,
            args=config,
            train_dataset=Dataset.from_list(rows),
        )
        trainer.train()
    if args.save:
        trainer.save_model(args.save)


if __name__ == "__main__":
    main()
