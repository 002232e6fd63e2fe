"""The program that a sandbox runs. It is uploaded alone, so it starts with the standard library."""

import importlib.util
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

HERE = Path(__file__).parent


def prepare() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"stepwire needs Python 3.10 or later, and the image has {sys.version}.")
    with tarfile.open(HERE / "files.tar") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(HERE)
    (HERE / "work").mkdir(exist_ok=True)
    os.chdir(HERE / "work")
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
    if subprocess.call(pip, env={**defaults, **os.environ}):
        sys.exit(f"pip could not install: {' '.join(requirements)}")


def serve() -> None:
    packed = (HERE / "job").read_bytes()
    (HERE / "job").unlink()  # it holds the token
    sys.path[:1] = [str(HERE / "lib"), str(HERE / "work")]
    from stepwire.launch._jobs import run_packed

    if trouble := run_packed(packed):
        print(trouble, file=sys.stderr, flush=True)
        os._exit(1)  # an env's thread must not put off the news


if __name__ == "__main__":
    if sys.argv[1:]:
        del sys.argv[1:]
        serve()
    else:
        prepare()
        os.environ.update(json.loads((HERE / "environ.json").read_text()))
        # Only a new interpreter reads the .pth files that pip has written, and all the variables.
        os.execv(sys.executable, [sys.executable, "-u", __file__, "serve"])
