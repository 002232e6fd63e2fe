"""A Minari data set of a recording's episodes."""

import contextlib
import itertools
import shutil
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

from gymnasium import spaces

from stepwire._errors import BridgeError
from stepwire._recordings.recording import Trajectory
from stepwire._wire.layout import Layout
from stepwire._wording import printable


def write_dataset(name: str, trajectories: Generator[Trajectory, None, None]) -> tuple[Path, Any]:
    """Returns its folder, and the `MinariDataset`. If anything fails, none of it is left."""
    try:
        import h5py  # noqa: F401
        import minari
        import PIL  # noqa: F401
        from minari.storage.datasets_root_dir import get_dataset_path
    except ImportError as error:
        raise BridgeError(
            f"Exporting needs Minari, h5py and Pillow ({error}), and so Python 3.11 or later. "
            "Install stepwire with its minari extra, or run: pip install 'minari[hdf5]' pillow"
        ) from None
    _check_name(name)
    if (folder := get_dataset_path(name)).exists():
        raise BridgeError(
            f"The data set {name} exists already, in {printable(folder)}. Choose another name or "
            "version."
        )
    with contextlib.closing(trajectories):
        if (first := next(trajectories, None)) is None:
            raise BridgeError("The recording has no finished episode to export.")
        _check_spaces(first)
        try:
            with warnings.catch_warnings():
                # Of each thing that it is not told, such as the author.
                warnings.filterwarnings("ignore", category=UserWarning, module="minari")
                return folder, minari.create_dataset_from_buffers(
                    name,
                    map(_buffer, itertools.chain([first], trajectories)),
                    observation_space=first.observation_space,
                    action_space=first.action_space,
                    data_format="hdf5",
                    jpeg_encoding=False,
                )
        except BaseException as error:
            if not isinstance(error, FileExistsError):  # or else another program has just made it
                shutil.rmtree(folder, ignore_errors=True)
            raise


def _check_name(name: str) -> None:
    from minari.dataset.minari_dataset import parse_dataset_id

    try:
        parse_dataset_id(name)
    except (ValueError, TypeError):
        raise BridgeError(
            f"Minari takes no data set named '{printable(name, 100)}'. Write it as "
            "cartpole/ppo-v0: an optional namespace of two letters or more, a name and a version."
        ) from None


def _check_spaces(trajectory: Trajectory) -> None:
    for root in ("observation", "action"):
        for leaf in Layout(getattr(trajectory, f"{root}_space"), root).leaves:
            if not (leaf.fixed or isinstance(leaf.space, spaces.Text)):
                raise BridgeError(
                    f"Minari cannot store the {printable(leaf.name)}, which is a "
                    f"{type(leaf.space).__name__}. stepwire.Recording gives such episodes."
                )
            if any(isinstance(key, str) and "/" in key for key in leaf.path):
                raise BridgeError(f"Minari cannot store the {printable(leaf.name)}: a key has '/'.")


def _buffer(trajectory: Trajectory) -> Any:
    from minari.data_collector import EpisodeBuffer

    def columns(space: Any, batch: Any) -> Any:
        """Minari takes a tuple for the parts of a Tuple space, so texts must be in a list."""
        layout = Layout(space, "")
        return layout.join([list(c) if type(c) is tuple else c for c in layout.split(batch)])

    seed = trajectory.seed
    return EpisodeBuffer(
        seed=seed if seed is not None and seed < 1 << 63 else None,  # HDF5 has no larger number
        observations=columns(trajectory.observation_space, trajectory.observations),
        actions=columns(trajectory.action_space, trajectory.actions),
        rewards=trajectory.rewards,
        terminations=trajectory.terminated,
        truncations=trajectory.truncated,
        infos={},
    )
