"""Saves and restores the `VecEnv` wrappers between a model and its bridge."""

from typing import Any

from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, VecTransposeImage

from stepwire._errors import BridgeError
from stepwire._wording import printable
from stepwire.sb3 import _files
from stepwire.sb3._vec_env import BridgeVecEnv

SavedWrapper = dict[str, Any]

# SB3 adds a VecTransposeImage by itself.
_CAN_BE_REBUILT = {kind.__name__: kind for kind in (VecNormalize, VecTransposeImage)}
# These belong to the process and not to the run. The last is VecMonitor's open file.
_NOT_SAVED = {"class_attributes", "render_mode", "metadata", "results_writer"}


def unwrap(env: object) -> tuple[BridgeVecEnv, list[VecEnvWrapper]]:
    """The bridge, and its wrappers from the inside out."""
    wrappers: list[VecEnvWrapper] = []
    while isinstance(env, VecEnvWrapper):
        wrappers.insert(0, env)
        env = env.venv
    if not isinstance(env, BridgeVecEnv):
        raise BridgeError(
            f"A checkpoint needs a BridgeVecEnv, bare or wrapped, and this env is a "
            f"{type(env).__name__}. Make a BridgeVecEnv with checkpoints=True."
        )
    return env, wrappers


def describe(wrapper: VecEnvWrapper) -> SavedWrapper:
    """What `complete` needs."""
    spaces = wrapper.observation_space, wrapper.action_space
    return {"name": type(wrapper).__name__, "spaces": spaces}


def save(wrapper: Any) -> SavedWrapper:
    # Asked of the class, since a wrapper hands unknown names on to the bridge.
    if has_methods := hasattr(type(wrapper), "state_dict"):
        state = wrapper.state_dict()
    else:  # not its pickle, from which VecNormalize leaves out the running returns
        state = {
            name: value
            for name, value in vars(wrapper).items()
            if name not in _NOT_SAVED and not isinstance(value, VecEnv)
        }
    writer = vars(wrapper).get("results_writer")
    file = _files.save_file(writer.file_handler) if isinstance(writer, ResultsWriter) else None
    return {"has_methods": has_methods, "state": state, "file": file}


def restore(wrapper: Any, saved: SavedWrapper) -> None:
    if saved["has_methods"]:
        wrapper.load_state_dict(saved["state"])
    else:
        vars(wrapper).update(saved["state"])
    if saved.get("file") and (writer := vars(wrapper).get("results_writer")):
        _files.restore_file(writer.file_handler, saved["file"])


def complete(env: VecEnv, saved: list[SavedWrapper]) -> VecEnv:
    """`env` inside the saved wrappers that it lacks. Raises if it is wrapped in another way."""
    _, wrappers = unwrap(env)
    ours, theirs = [type(each).__name__ for each in wrappers], [each["name"] for each in saved]
    if ours != theirs[: len(ours)] or set(theirs[len(ours) :]) - set(_CAN_BE_REBUILT):
        raise BridgeError(
            f"The checkpoint is of a run with other wrappers: {theirs} from the inside out, where "
            f"this one has {ours}. Wrap the bridge as it was wrapped then."
        )
    for wrapper, old in zip(wrappers, saved, strict=False):
        if (spaces := (wrapper.observation_space, wrapper.action_space)) != old["spaces"]:
            raise BridgeError(
                f"The checkpoint is of a run whose {old['name']} had other spaces: "
                f"{printable(old['spaces'])}, where this one has {printable(spaces)}. Make the "
                "envs and their wrappers as they were made then."
            )
    for old in saved[len(wrappers) :]:
        # Without its constructor, whose arguments are among the saved attributes.
        rebuilt = object.__new__(_CAN_BE_REBUILT[old["name"]])
        VecEnvWrapper.__init__(rebuilt, env, *old["spaces"])
        env = rebuilt
    return env
