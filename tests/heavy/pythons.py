"""Other Python environments: making one that plays another machine, and running code in one."""

import re
import subprocess
import venv
from importlib.metadata import distribution

from packaging.requirements import Requirement

from tests.helpers.support import ROOT, client_environment


def make_python(folder, projects):
    """It has no stepwire. The projects, and what they require, are links to this environment's."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    pending = [Requirement(project).name for project in projects]
    for name in pending:
        found = distribution(name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
        for needed in map(Requirement, found.requires or ()):
            applies = not needed.marker or needed.marker.evaluate({"extra": ""})
            if applies and needed.name not in pending:
                pending.append(needed.name)
    return folder / "bin/python"


def run_python(python, *arguments):
    """Its output, if it succeeds."""
    environment = client_environment(STEPWIRE_TOKEN="both sides hold this")
    done = subprocess.run(
        [python, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def passed_checks(trainer, client, checks, *links):
    """Run checks of stack.py, with the trainer on one Python and its client on another."""
    return re.findall(
        r"(\w+) passed", run_python(trainer, "-m", "tests.heavy.stack", checks, client, *links)
    )
