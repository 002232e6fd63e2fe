"""An env's error is a RemoteError, and also of the env's class where the trainer can have that."""

import asyncio
import builtins
import copy
import errno
import json
import pickle
import sys
import traceback
import types

import numpy as np
import pytest

from stepwire import BridgeTimeout, ClientLost, RemoteError
from stepwire._wire import messages as m
from stepwire._wire.env_errors import describe_error, make_error
from stepwire.gym import BridgeEnv, BridgeVectorEnv
from tests.helpers.callers import ONE_FILE, Witness, launcher
from tests.helpers.support import without_wait_notices
from tests.helpers.threads import Threads

SCRIPT = """
import pickle, threading, gymnasium, stepwire, stepwire.gym

class Broke(ValueError):
    def __init__(self, balance, *, owner):
        super().__init__(balance)
        self.owner, self.lock = owner, threading.Lock()

class Owner:
    name = "Ada"

class Account(gymnasium.Wrapper):
    def step(self, action):
        raise Broke(-3, owner=Owner())

envs = stepwire.gym.BridgeVectorEnv([lambda: Account(gymnasium.make("CartPole-v1"))])
envs.reset()
try:
    envs.step([0])
except Broke as error:
    again = pickle.loads(pickle.dumps(error))
    print(isinstance(again, Broke), isinstance(again, stepwire.RemoteError), again.args)
    print(type(again.owner) is Owner, hasattr(again, "lock"), again.slots)
"""


def carried(error, trusted=False):
    description = m.ANYTHING.decode(m.to_msgpack(describe_error(error, trusted)))
    return make_error(description, trusted, "the message", "client", [2], 7)


def named(*paths, **parts):
    return make_error({"classes": list(paths), **parts}, False, "the message")


@pytest.mark.parametrize("where", ["step", "reset"])
def test_an_except_clause_catches_the_env_s_class_and_the_run_goes_on(closing, where):
    class Failing(Witness):
        def reset(self, **given):
            return json.loads("[tensor, numpy") if given.get("seed") else super().reset()

        def step(self, action):
            json.loads("[")

    envs = closing(BridgeVectorEnv(2, launcher=Threads(Failing)))
    envs.reset()
    with pytest.raises(json.JSONDecodeError, match=rf"(?s)slot 0.*in a {where}.*Traceback") as info:
        envs.step([0, 0]) if where == "step" else envs.reset(seed=1)
    assert isinstance(info.value, RemoteError)
    assert (info.value.pos, info.value.slots) == (1, (0,))
    assert envs.reset()[0].shape == (2, 4)


def test_advice_is_added_without_changing_the_class(closing):
    class Tensors(Witness):
        def reset(self, **given):
            raise ValueError("can't convert a tensor to numpy")

    with pytest.raises(ValueError, match="action_device"):
        closing(BridgeEnv(launcher=Threads(Tensors))).reset()


@pytest.mark.parametrize("client", ["stranger", ONE_FILE])
def test_a_call_s_error_has_its_arguments_and_attributes(closing, client):
    env = closing(BridgeEnv(launcher=launcher(client, "Witness")))
    with pytest.raises(FileNotFoundError) as info:
        env.get_wrapper_attr("fail")()
    error = info.value
    assert (error.errno, error.args[0], error.filename) == (errno.ENOENT, 2, "/no/such/file")


def test_a_class_of_the_training_script_is_caught_under_local(spawn, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    output = spawn(*without_wait_notices(tmp_path / "train.py"), cwd=tmp_path).communicate()[0]
    assert output.splitlines()[-2:] == ["True True (-3,)", "True False (0,)"], output


@pytest.mark.parametrize("trusted", [False, True])
def test_every_built_in_error_is_of_its_class_and_prints_and_pickles(trusted):
    kinds = {kind for kind in vars(builtins).values() if isinstance(kind, type)}
    kinds = {kind for kind in kinds if issubclass(kind, Exception) and "Group" not in str(kind)}
    for kind in kinds - {StopIteration, StopAsyncIteration}:
        error = carried(kind.__new__(kind, "why"), trusted)
        for each in (error, pickle.loads(pickle.dumps(error)), copy.deepcopy(error)):
            assert isinstance(each, kind) and isinstance(each, RemoteError), kind
            assert (str(each), each.client, each.slots, each.step) == (
                "the message",
                "client",
                (2,),
                7,
            )
            assert traceback.format_exception_only(each)[-1].endswith(": the message\n")


def test_a_class_that_the_trainer_lacks_gives_all_the_bases_that_it_has():
    class Own(KeyError, ZeroDivisionError):
        step = property(lambda self: "its own")

    error = Own(np.float32(2))
    error._secret, error.large = "key", bytes(2 << 20)
    stranger, child = carried(error), carried(error, trusted=True)
    assert repr(stranger) == "RemoteError(KeyError, ZeroDivisionError)('the message')"
    assert (type(stranger.args[0]), hasattr(stranger, "large")) == (np.float32, False)
    assert b"_secret" not in m.to_msgpack(describe_error(error, False))
    assert (isinstance(child, Own), child._secret, child.step) == (True, "key", 7)
    assert isinstance(pickle.loads(pickle.dumps(child)), Own)


class Cancelled(asyncio.CancelledError, ValueError):
    pass


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    "kind",
    [StopIteration, StopAsyncIteration, SystemExit, KeyboardInterrupt, ClientLost, BridgeTimeout],
)
def test_it_never_becomes_an_error_that_means_something_else(kind, trusted):
    assert not isinstance(carried(kind("why"), trusted), kind)
    assert not isinstance(named(f"{kind.__module__}:{kind.__name__}"), kind)
    error = carried(Cancelled(), trusted)
    assert isinstance(error, ValueError) and not isinstance(error, asyncio.CancelledError)


def test_nothing_is_imported_or_run_on_a_stranger_s_word(monkeypatch, tmp_path):
    ran = []

    class Plain(Exception):
        def __new__(cls, *args):
            ran.append("new")

        def __init__(self, *args):
            ran.append("init")

    class Registered(Exception):
        def __init_subclass__(cls):
            ran.append("subclass")

    class Finalized(Exception):
        def __del__(self):
            ran.append("del")

    module = types.ModuleType("known")
    vars(module).update(Plain=Plain, Registered=Registered, Finalized=Finalized)
    module.__getattr__ = ran.append
    monkeypatch.setitem(sys.modules, "known", module)
    (tmp_path / "unknown.py").write_text("class Error(Exception): ...")
    monkeypatch.syspath_prepend(tmp_path)
    paths = [f"known:{name}" for name in ("Registered", "Finalized", "Lazy", "Plain")]
    pickled = {"$": "pickle", "data": b"cunknown\nError\n."}
    error = named("unknown:Error", "os:system", *paths, **{"class": pickled})
    assert type(error).__bases__[1:] == (Plain,)
    del error
    assert (ran, "unknown" in sys.modules) == ([], False)


@pytest.mark.parametrize("kind", ["SyntaxError", "ImportError"])
def test_a_stranger_s_attributes_do_not_steer_the_traceback(kind):
    names = "text", "filename", "name_from", "__notes__", "with_traceback"
    error = named(f"builtins:{kind}", attributes=dict.fromkeys(names, "\x1b[2J") | {"lineno": 1})
    assert "\x1b" not in "".join(traceback.format_exception(error.with_traceback(None)))
    assert getattr(error, "name_from", None) is None


@pytest.mark.parametrize("junk", [None, 3, "text", [None, 3], {"$": "array"}, {"a": {"$": "x"}}])
def test_a_malformed_description_gives_a_plain_remote_error(junk):
    error = make_error(dict.fromkeys(["class", "classes", "args", "attributes"], junk), False, "a")
    assert repr(error) == "RemoteError('a')"
