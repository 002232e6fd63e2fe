"""Names for new files, so that none is written over."""

import itertools
import os
from pathlib import Path


def unused_path(path: Path) -> Path:
    """`path` itself, or else the first that is free of name-2, name-3 and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))
