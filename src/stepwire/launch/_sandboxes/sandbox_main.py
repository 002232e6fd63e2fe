"""The program that a sandbox runs. It is uploaded alone, so it starts with the standard library."""

import fcntl
import importlib.util
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

# This client's uploads. Other clients may have theirs beside it: on Docker's host network, all of
# a server's commands reach the one container that got the port.
HERE = Path(__file__).parent


def claim_home() -> Path:
    """Where stepwire and the user's files go: the usual folder, unless another client has it."""
    try:
        (HERE.parent / "lib").mkdir()
    except FileExistsError:
        return HERE
    return HERE.parent


def prepare(home: Path) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"stepwire needs Python 3.10 or later, and the image has {sys.version}.")
    with tarfile.open(HERE / "files.tar") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(home)
    (home / "work").mkdir(exist_ok=True)
    os.chdir(home / "work")
    requirements = json.loads((HERE / "requirements.json").read_text())
    if importlib.util.find_spec("pip") is None:
        print("The image has no pip, so it must already hold:", *requirements, flush=True)
        return
    defaults = {
        "PIP_BREAK_SYSTEM_PACKAGES": "1",  # the system is a sandbox, made to be thrown away
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_ROOT_USER_ACTION": "ignore",
    }
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-input", "--", *requirements]
    with open(HERE.parent / "pip.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two at once would write over each other's files
        failed = subprocess.call(pip, env={**defaults, **os.environ})
    if failed:
        sys.exit(f"pip could not install: {' '.join(requirements)}")


def serve(home: Path) -> None:
    packed = (HERE / "job").read_bytes()
    (HERE / "job").unlink()  # it holds the token
    sys.path[:1] = [str(home / "lib"), str(home / "work")]
    from stepwire.launch._jobs import run_packed

    if trouble := run_packed(packed):
        print(trouble, file=sys.stderr, flush=True)
        os._exit(1)  # an env's thread must not put off the news


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(Path(sys.argv.pop()))
    else:
        home = claim_home()
        prepare(home)
        os.environ.update(json.loads((HERE / "environ.json").read_text()))
        # Only a new interpreter reads the .pth files that pip has written, and all the variables.
        os.execv(sys.executable, [sys.executable, "-u", __file__, str(home)])
