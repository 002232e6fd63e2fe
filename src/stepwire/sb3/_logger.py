"""Saves and restores SB3's logger: its files, and the values that it has yet to write."""

from typing import Any

from stable_baselines3.common import logger as logging
from stable_baselines3.common.base_class import BaseAlgorithm

from stepwire.sb3 import _files

_FORMATS = {
    logging.HumanOutputFormat: "log",
    logging.CSVOutputFormat: "csv",
    logging.JSONOutputFormat: "json",
    logging.TensorBoardOutputFormat: "tensorboard",
}
_PENDING = "name_to_value", "name_to_count", "name_to_excluded"


def outputs(logger: logging.Logger) -> dict[tuple[str, int], Any]:
    """Each by its format, as `configure` names it, and its place among those of that format."""
    found: dict[tuple[str, int], Any] = {}
    for output in logger.output_formats:
        names = (name for kind, name in _FORMATS.items() if isinstance(output, kind))
        name = next(names, type(output).__name__)
        if name == "log" and not _files.is_file(getattr(output, "file", None)):
            name = "stdout"
        found[name, sum(key[0] == name for key in found)] = output
    return found


def _settings(model: BaseAlgorithm, run_name: str | None) -> object:
    """All that decides where SB3's own logger writes."""
    return model.verbose, model.tensorboard_log, run_name


def save(model: BaseAlgorithm, run_name: str | None) -> dict[str, Any]:
    files: dict[tuple[str, int], Any] = {}
    for key, output in outputs(model.logger).items():
        if key[0] == "tensorboard":
            files[key] = _files.save_writer(output.writer)
        elif key[0] in _FORMATS.values() and _files.is_file(output.file):
            files[key] = _files.save_file(output.file), list(getattr(output, "keys", ()))
    return {
        "folder": model.logger.dir,
        "formats": [name for name, place in outputs(model.logger) if place == 0],
        "is_custom": model._custom_logger,
        "settings": _settings(model, run_name),
        "files": files,
        "pending": {name: dict(getattr(model.logger, name)) for name in _PENDING},
    }


def reopen(model: BaseAlgorithm, saved: dict[str, Any], run_name: str | None) -> bool:
    """Gives the model a logger in the saved one's folder, unless the script has chosen another.

    SB3 would take the newest run's folder for TensorBoard, which may be another run's.
    """
    if model._custom_logger or saved["settings"] != _settings(model, run_name):
        return False
    if not (saved["folder"] and saved["files"]):
        return False
    formats = [name for name in saved["formats"] if name in ("stdout", *_FORMATS.values())]
    model.set_logger(logging.configure(saved["folder"], formats))
    return True


def restore(logger: logging.Logger, saved: dict[str, Any]) -> None:
    for key, output in outputs(logger).items():
        if key not in saved["files"]:
            continue
        if key[0] == "tensorboard":
            _files.restore_writer(output.writer, saved["files"][key])
        else:
            file, columns = saved["files"][key]
            _files.restore_file(output.file, file)
            if key[0] == "csv":
                output.keys = columns
    for name, values in saved["pending"].items():
        getattr(logger, name).clear()
        getattr(logger, name).update(values)
