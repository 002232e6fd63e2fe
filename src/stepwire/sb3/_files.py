"""Takes open files and TensorBoard's writers back to where a checkpoint found them."""

import io
import os
import sys
from pathlib import Path
from typing import IO, Any, NamedTuple


class SavedFile(NamedTuple):
    """With its contents, since the next script empties the file when it opens it."""

    name: str
    mode: str
    encoding: str | None
    contents: bytes | None  # None if it is only read
    position: int | None  # None if it is closed


def is_file(value: object) -> bool:
    """Whether it is what `open` returns for a regular file."""
    stream = value.buffer if isinstance(value, io.TextIOWrapper) else value
    raw = getattr(stream, "raw", stream) if isinstance(stream, io.IOBase) else None
    return isinstance(raw, io.FileIO) and not isinstance(raw.name, int) and os.path.isfile(raw.name)


def save_file(file: IO[Any]) -> SavedFile:
    position = None
    if not file.closed:
        file.flush()
        position = file.tell()
    contents = Path(file.name).read_bytes() if set(file.mode) & set("wax+") else None
    return SavedFile(file.name, file.mode, getattr(file, "encoding", None), contents, position)


def restore_file(file: IO[Any], saved: SavedFile) -> None:
    if not file.closed:
        file.flush()
    if saved.contents is not None:
        path = Path(file.name)
        # Other programs may append to it too, so nothing is thrown away.
        if "a" in saved.mode and (later := path.read_bytes().removeprefix(saved.contents)):
            with undone(path).open("ab") as kept:
                kept.write(later)
        path.write_bytes(saved.contents)
    if saved.position is None:
        file.close()
    elif not file.closed:
        file.seek(0, os.SEEK_END)  # which drops what it has read ahead
        file.seek(saved.position)


def undone(path: Path) -> Path:
    """Where what was written to `path` after the checkpoint is kept."""
    return path.with_name(f"{path.name}.undone")


def reopen_file(saved: SavedFile) -> IO[Any]:
    if saved.contents is not None:
        Path(saved.name).parent.mkdir(parents=True, exist_ok=True)
        Path(saved.name).touch()
    file = open(saved.name, saved.mode.replace("x", "w"), encoding=saved.encoding)  # noqa: SIM115
    restore_file(file, saved)
    return file


class SavedWriter(NamedTuple):
    """With only the sizes of its event files, since no script empties those."""

    folder: str
    files: dict[str, tuple[str, int]]  # the name and the size, for each folder that it writes to


def is_writer(value: object) -> bool:
    module = sys.modules.get("torch.utils.tensorboard")
    return isinstance(value, getattr(module, "SummaryWriter", ()))


def save_writer(writer: Any) -> SavedWriter:
    writer.flush()
    files = {}
    for folder, each in (writer.all_writers or {}).items():
        if (path := Path(each.event_writer._file_name)).is_file():  # and not in a bucket
            files[folder.removeprefix(str(writer.log_dir))] = path.name, path.stat().st_size
    return SavedWriter(str(writer.log_dir), files)


def restore_writer(writer: Any, saved: SavedWriter) -> None:
    """The writer goes on in the saved event files. Other runs' in the folder are left alone."""
    from torch.utils.tensorboard import FileWriter

    for suffix, (name, size) in saved.files.items():
        folder = f"{writer.log_dir}{suffix}"
        path = Path(folder, name)
        if not path.is_file() or path.stat().st_size < size:
            continue
        writer._get_file_writer()
        if folder not in writer.all_writers:
            writer.all_writers[folder] = FileWriter(folder)
        unused = writer.all_writers[folder].event_writer
        unused.close()
        if Path(unused._file_name) != path:
            os.unlink(unused._file_name)
        os.truncate(path, size)
        writer.all_writers[folder].event_writer = _ContinuedEvents(folder, path)


def reopen_writer(saved: SavedWriter) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(saved.folder)
    restore_writer(writer, saved)
    return writer


class _ContinuedEvents:
    """In place of TensorBoard's `EventFileWriter`, which can only begin a new file."""

    def __init__(self, folder: str, path: Path) -> None:
        self._folder, self._file_name = folder, os.path.abspath(path)

    def get_logdir(self) -> str:
        return self._folder

    def add_event(self, event: Any) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        with open(self._file_name, "ab") as file:
            RecordWriter(file).write(event.SerializeToString())

    def flush(self) -> None:
        """Nothing is held back."""

    close = flush
