"""The lowest versions that pyproject.toml allows, on either side of a link from the newest."""

import re
import sys

import pytest

from tests.heavy.pythons import passed_checks, run_python
from tests.helpers.support import ROOT

PYTHONS = {
    "newest": sys.executable,
    "oldest": ROOT / ".venv-oldest" / "bin" / "python",
    "oldest-sb3": ROOT / ".venv-oldest-sb3" / "bin" / "python",
    "gymnasium-1.0": ROOT / ".venv-oldest-1.0" / "bin" / "python",
}

pytestmark = pytest.mark.timeout(600)


def test_the_oldest_stack_has_the_oldest_python():
    (least,) = re.findall(r'requires-python = ">=(.*)"', (ROOT / "pyproject.toml").read_text())
    assert run_python(PYTHONS["oldest"], "-V").startswith(f"Python {least}.")


@pytest.mark.parametrize("stack", ["oldest", "oldest-sb3"])
def test_the_versions_are_the_lower_bounds(stack):
    bounds = dict(re.findall(r'"([\w-]+)>=([\d.]+)"', (ROOT / "pyproject.toml").read_text()))
    names = ["cloudpickle", "gymnasium", "lz4", "msgspec", "numpy", "pyzmq", "websockets", "xxhash"]
    names += ["stable-baselines3"] if stack == "oldest-sb3" else []
    script = "import importlib.metadata as m, sys; print(*map(m.version, sys.argv[1:]))"
    versions = run_python(PYTHONS[stack], "-c", script, *names).split()
    for name, version in zip(names, versions, strict=True):
        assert version in (bounds[name], f"{bounds[name]}.0"), name


@pytest.mark.parametrize(
    ("trainer", "client", "checks"),
    [
        ("oldest", "oldest", "no_torch,vector,modes,calls,batched,other_apis,old_wrappers"),
        ("oldest", "newest", "vector,single,calls,batched"),
        ("newest", "oldest", "vector,single,calls,batched,sb3"),
        ("oldest-sb3", "newest", "sb3"),
        ("gymnasium-1.0", "gymnasium-1.0", "vector,modes,calls,batched,statistics"),
    ],
)
def test_a_trainer_on_one_stack_is_served_by_a_client_on_another(trainer, client, checks):
    assert passed_checks(PYTHONS[trainer], PYTHONS[client], checks) == checks.split(",")
