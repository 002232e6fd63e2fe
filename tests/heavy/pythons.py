"""Python environments that play other machines: they hold only what is named, and no stepwire."""

import venv
from importlib.metadata import distribution

from packaging.requirements import Requirement


def make_python(folder, projects):
    """The projects, and what they require, are links to this environment's."""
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
