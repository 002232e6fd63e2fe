"""An ordinary SB3 project, as a script: `whole_project.py FOLDER [TIMESTEP DELAY]`.

It is killed `DELAY` seconds after `TIMESTEP`. Without those two it runs in-process, undisturbed.
"""

import enum
import os
import signal
import sys
import threading
from pathlib import Path

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from stepwire.sb3 import BridgeVecEnv, Checkpoint, resume

TOTAL = 3072
learning_rate = 3e-3


class Mood(enum.Enum):
    KIND, STERN = 1, 2


class Curriculum(BaseCallback):
    """Pushes harder after every twenty episodes, and halves the learning rate."""

    def _on_training_start(self):
        self.force, self.episodes, self.moods = 5.0, 0, [Mood.KIND]
        self.training_env.env_method("set_wrapper_attr", "force_mag", self.force)

    def _on_step(self):
        global learning_rate
        self.episodes += self.locals["dones"].sum()
        if self.episodes >= 20:
            self.force += 1 if self.moods[-1] is Mood.KIND else 2
            self.moods.append(Mood.STERN if self.moods[-1] is Mood.KIND else Mood.KIND)
            self.episodes, learning_rate = 0, learning_rate / 2
            self.training_env.env_method("set_wrapper_attr", "force_mag", self.force)
        self.logger.record("curriculum/force", self.force)
        return True


class Kill(BaseCallback):
    def __init__(self, timestep, delay):
        super().__init__()
        self.timestep, self.delay = timestep, delay

    def _on_step(self):
        if self.num_timesteps == self.timestep:
            threading.Timer(self.delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return True


def main(folder, timestep=None, delay=None):
    out, path = Path(folder, "out"), Path(folder, "run.zip")
    bridge = {"vec_env_cls": BridgeVecEnv, "vec_env_kwargs": {"checkpoints": True}}
    options = {"seed": 0, "monitor_dir": f"{out}/monitor", **(bridge if timestep else {})}
    env = VecNormalize(make_vec_env("CartPole-v1", 2, **options))
    held_out = make_vec_env("CartPole-v1", seed=9, monitor_dir=f"{out}/held_out")
    held_out = VecNormalize(held_out, training=False)
    if path.exists():
        model = resume(PPO, path, env)
    else:
        settings = {"n_steps": 64, "n_epochs": 2, "tensorboard_log": f"{out}/tb", "seed": 0}
        model = PPO("MlpPolicy", env, lambda _: learning_rate, device="cpu", **settings)
    print(model.num_timesteps, flush=True)
    paths = {"log_path": out, "best_model_save_path": out}
    callbacks = [
        Curriculum(),
        EvalCallback(held_out, None, None, 2, 100, deterministic=False, verbose=0, **paths),
        CheckpointCallback(150, f"{out}/models", save_vecnormalize=True),
    ]
    if timestep:
        callbacks += [Checkpoint(path, every=300), Kill(int(timestep), float(delay))]
    model.learn(TOTAL - model.num_timesteps, callbacks, reset_num_timesteps=False)
    model.save(out / "final")
    env.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
