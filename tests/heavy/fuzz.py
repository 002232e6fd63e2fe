"""python -m tests.heavy.fuzz native|plugrl|host [libFuzzer's flags]"""

import logging
import random
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["stepwire"]):
    from tests.helpers import fuzzing, host_fuzzing

LIMITS = ["-timeout=10", "-rss_limit_mb=2048", "-max_len=8192", "-print_final_stats=1"]


def mutate(data, most, seed):
    changed = fuzzing.mutate(data, random.Random(seed)) if seed % 2 else None
    return changed if changed and len(changed) <= most else atheris.Mutate(data, most)


def main():
    logging.disable()
    warnings.simplefilter("ignore")
    cases = {**fuzzing.CASES, "host": host_fuzzing.cases}[sys.argv[1]]()
    # libFuzzer ends the process itself, so the corpus is left where `make clean` finds it.
    folder = tempfile.mkdtemp(prefix="corpus-", dir=sys.prefix)
    for index, data in enumerate(fuzzing.corpus(cases)):
        Path(folder, str(index)).write_bytes(data)
    # A host's cases replay each other's seeds, which would therefore be dropped as nothing new.
    kept = ["-keep_seed=1", "-reduce_inputs=0"] * (sys.argv[1] == "host")
    arguments = [sys.argv[0], folder, *LIMITS, *kept, *sys.argv[2:]]
    atheris.Setup(arguments, partial(fuzzing.run, cases), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
