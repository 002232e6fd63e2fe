"""Takes back the files of `EvalCallback`, `CheckpointCallback` and an evaluation env's bridge.

A model that the saved run wrote later is not deleted. It gets the suffix `.undone`, and is removed
only once the same run has gone past it again.
"""

import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback

from stepwire.sb3._files import undone
from stepwire.sb3._vec_env import BridgeVecEnv


def save(owner: object) -> Any:
    if isinstance(owner, BridgeVecEnv):
        return owner.server.save_log()
    if isinstance(owner, CheckpointCallback):
        return [path.name for path in _periodic(owner)]
    files = _evaluations(owner) if isinstance(owner, EvalCallback) else {}
    return {name: path.read_bytes() if path.exists() else None for name, path in files.items()}


def restore(owner: object, saved: Any) -> None:
    if isinstance(owner, BridgeVecEnv):
        owner.server.restore_log(saved)
    elif isinstance(owner, CheckpointCallback):
        for path, timesteps in _periodic(owner).items():
            if path.name not in saved and timesteps > owner.num_timesteps:
                os.replace(path, undone(path))
    elif isinstance(owner, EvalCallback):
        for name, path in _evaluations(owner).items():
            if name in saved and saved[name] != (path.read_bytes() if path.exists() else None):
                if name == "best" and _timesteps(path) > _timesteps(undone(path)):
                    os.replace(path, undone(path))
                path.unlink(missing_ok=True)
                if saved[name] is not None:
                    partial = path.with_name(f"{path.name}.partial")
                    partial.write_bytes(saved[name])
                    os.replace(partial, path)


def remove_what_was_done_again(owner: object) -> None:
    if isinstance(owner, CheckpointCallback):
        for path in _periodic(owner):
            undone(path).unlink(missing_ok=True)
    elif isinstance(owner, EvalCallback):
        best = _evaluations(owner).get("best")
        if best and _timesteps(undone(best)) <= _timesteps(best):
            undone(best).unlink(missing_ok=True)


def _evaluations(callback: EvalCallback) -> dict[str, Path]:
    files = {}
    if callback.best_model_save_path is not None:
        files["best"] = Path(callback.best_model_save_path, "best_model.zip")
    if callback.log_path is not None:
        files["evaluations"] = Path(f"{callback.log_path}.npz")
    return files


def _periodic(callback: CheckpointCallback) -> dict[Path, int]:
    """Its files, with their timesteps."""
    start = Path(callback.save_path, f"{callback.name_prefix}_")
    form = re.escape(start.name) + r"(?:replay_buffer_|vecnormalize_)?(\d+)_steps\.(?:zip|pkl)"
    matches = {path: re.fullmatch(form, path.name) for path in start.parent.glob("*")}
    return {path: int(match[1]) for path, match in matches.items() if match}


def _timesteps(model: Path) -> int:
    """-1 if the file is missing or torn."""
    try:
        with zipfile.ZipFile(model) as archive:
            return int(json.loads(archive.read("data"))["num_timesteps"])
    except (OSError, KeyError, ValueError, zipfile.BadZipFile):
        return -1
