"""A checkpoint's file: a zip that is written whole or not at all, and checked before it is read.

`manifest.json` has the format's version, `model.zip` is what `model.save` writes, and `run.pickle`
is everything else. The zip's comment, which ends the file, is a digest of all the bytes before it.

The pickles name the classes and functions of `_files`, `_objects` and `_pickles` that read them
back, so those names are part of the format.
"""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import cloudpickle
from xxhash import xxh3_64

from stepwire._errors import BridgeError
from stepwire._records.versions import check_version
from stepwire._wording import printable

FORMAT, VERSION = "stepwire sb3", 2
_DIGEST_SIZE = 16
_BLOCK = 1 << 20


def write(path: Path, model: bytes, run: object) -> None:
    # Always the same name, so that the next save takes over what a killed one has left.
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w+b") as file:
                _fill(file, model, run)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise BridgeError(
            f"Cannot write the checkpoint {printable(path)}: {printable(error)}. An earlier one "
            "there is intact. Give the path of a file that you can write, on a disk with room."
        ) from None


def _fill(file: IO[bytes], model: bytes, run: object) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = bytes(_DIGEST_SIZE)
        archive.writestr("manifest.json", json.dumps({"format": FORMAT, "version": VERSION}))
        archive.writestr("model.zip", model)
        with archive.open("run.pickle", "w", force_zip64=True) as member:
            try:
                cloudpickle.dump(run, member, protocol=5)  # which does not copy a replay buffer
            except (TypeError, pickle.PicklingError) as error:
                raise BridgeError(
                    f"The run cannot be saved: {printable(error)}. Keep that out of the replay "
                    "buffer and the logger."
                ) from error
    digest = _digest(file)
    file.seek(-_DIGEST_SIZE, os.SEEK_END)
    file.write(digest)


def read(path: Path) -> tuple[io.BytesIO, Any]:
    """The model's file, and the rest of the run."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise BridgeError(
            f"Cannot read the checkpoint {printable(path)}: {error.strerror}."
        ) from None
    with file:
        damaged = BridgeError(
            f"The checkpoint {printable(path)} is damaged, or is no file that Checkpoint has "
            "written. Use another."
        )
        try:
            archive = zipfile.ZipFile(file)
            manifest = json.loads(archive.read("manifest.json"))
            kind, version = manifest["format"], manifest["version"]
        except Exception as error:  # zipfile has many kinds of error for a broken header
            raise damaged from error
        if kind != FORMAT:
            raise damaged
        check_version(version, VERSION)
        if _digest(file) != file.read():
            raise damaged
        with archive.open("run.pickle") as member:
            try:
                run = pickle.load(member)
            except (ImportError, AttributeError) as error:
                raise BridgeError(
                    f"The checkpoint {printable(path)} needs code that is missing here: "
                    f"{printable(error)}. Install the packages that the saved run had."
                ) from error
        return io.BytesIO(archive.read("model.zip")), run


def _digest(file: IO[bytes]) -> bytes:
    """Of all that comes before the comment, which is where it leaves the file."""
    size, digest = file.seek(0, os.SEEK_END) - _DIGEST_SIZE, xxh3_64()
    file.seek(0)
    for start in range(0, size, _BLOCK):
        digest.update(file.read(min(_BLOCK, size - start)))
    return digest.hexdigest().encode()
