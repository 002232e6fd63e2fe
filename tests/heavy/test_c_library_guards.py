"""The C library with a caller or a server that makes mistakes."""

import contextlib
import ctypes
import random
import re
import shlex
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_double, c_int, c_void_p

import pytest

from stepwire import BridgeError, BridgeServer, ClientLost
from stepwire._check.harness import Harness
from stepwire._check.peer import RunSettings
from stepwire._check.verdicts import Fault
from stepwire._links.address import Address
from stepwire._options import parse_options
from stepwire.server._joining.run_spaces import RunSpaces
from tests.helpers.c_programs import BUILD, PROBE
from tests.helpers.proxy import Proxy
from tests.helpers.raw import frame
from tests.helpers.support import ROOT, address, reserved_address, until
from tests.helpers.users import ALICE, User, needs_root, train

OK, ERROR, IDLE, TASK = range(4)
OBSERVATION, ACTION = range(2)
FLOAT32, UINT8 = 0, 6
HEADER = ROOT / "clients/c/include/stepwire.h"


class Client:
    """The library through ctypes: `client.discrete(...)` is `stepwire_discrete(client, ...)`."""

    def __init__(self):
        self.library = ctypes.CDLL(BUILD / "libstepwire.so")
        self.library.stepwire_create.restype = c_void_p
        self.library.stepwire_error.restype = c_char_p
        self.pointer = c_void_p(self.library.stepwire_create())

    def __getattr__(self, name):
        def convert(value):
            if isinstance(value, list):
                return (c_int * len(value))(*value)
            if isinstance(value, str):
                return value.encode()
            return c_double(value) if isinstance(value, float) else value

        function = getattr(self.library, f"stepwire_{name}")
        return lambda *arguments: function(self.pointer, *map(convert, arguments))

    def declare(self, where):
        self.set_address(where)
        self.discrete(OBSERVATION, None, 2)
        self.discrete(ACTION, None, 2)

    def close(self):
        self.destroy()
        self.pointer = None


def in_thread(work):
    thread = ThreadPoolExecutor(1)
    future = thread.submit(work)
    thread.shutdown(wait=False)
    return future


@pytest.fixture
def library(closing):
    return closing(Client())


@pytest.fixture
def nowhere(closing):
    return reserved_address(closing)


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([("discrete", ACTION, "a", 0)], "stepwire_discrete: the action 'a' is empty"),
        ([("discrete", ACTION, "a", 2)] * 2, "clashes with an earlier"),
        ([("discrete", ACTION, "a", 2), ("discrete", ACTION, None, 2)], "clashes"),
        ([("discrete", ACTION, None, 2), ("discrete", ACTION, "a", 2)], "clashes"),
        ([("discrete", ACTION, "a", 2), ("discrete", ACTION, "a/b", 2)], "clashes"),
        ([("discrete", ACTION, "a/", 2)], "has an empty part"),
        ([("discrete", ACTION, "a" * 257, 2)], "at most 256 bytes"),
        ([("discrete", 7, None, 2)], "the role must be"),
        ([("image", None, 2**20, 2**20, 3)], "nor pass 1 GiB"),
        ([("multi_discrete", ACTION, None, 2, None)], "must not be NULL"),
        ([("box", ACTION, None, 11, 1, [1], 0.0, 1.0)], "not one of stepwire_dtype"),
        ([("box", ACTION, None, FLOAT32, 1, None, 0.0, 1.0)], "a size for each"),
        ([("box", ACTION, None, FLOAT32, 1, [1], 1.0, 0.0)], "low must be at most high"),
        ([("box", ACTION, None, UINT8, 1, [1], 0.0, 256.0)], "that the dtype can hold"),
        ([("set_num_envs", 0)], "num_envs is '0', and must be a whole number from 1 to"),
        ([("set_first_slot", -1)], "first_slot is '-1'"),
        ([("set_address", "tcp://127.0.0.1:0")], "use ws://HOST:PORT or shm://NAME"),
        ([("set_address", "ws://me:secret@127.0.0.1:0")], "connect to '127.0.0.1:0'"),
        ([("set_address", "shm://a/b")], "must be 1 to 64 letters"),
        ([("discrete", ACTION, None, 2)], "no observation space is declared"),
        ([("serve", byref((c_void_p * 5)()), None)], "needs a `reset` and a `step` handler"),
    ],
)
def test_a_wrong_call_is_the_clients_lasting_error(library, nowhere, capfd, calls, message):
    library.set_address(nowhere)
    for name, *arguments in calls:
        getattr(library, name)(*arguments)
    assert library.poll(0.0, byref(c_void_p())) == ERROR
    assert library.set_name("later") == ERROR
    assert message in library.error().decode()
    assert capfd.readouterr().err == f"stepwire: {library.error().decode()}\n"


@needs_root
@pytest.mark.parametrize(("insecure", "outcome"), [(0, ERROR), (1, TASK)])
def test_a_program_may_choose_to_trust_another_user(library, closing, insecure, outcome):
    library.declare(closing(User(ALICE, train)).hear())
    library.set_insecure(insecure)
    assert library.poll(30.0, byref(c_void_p())) == outcome


def test_a_wrong_variable_is_named(spawn, nowhere):
    client = spawn(*PROBE, "serve", STEPWIRE_CONNECT=nowhere, STEPWIRE_NUM_ENVS="4x")
    assert "STEPWIRE_NUM_ENVS is '4x'" in client.stdout.read()
    assert client.wait(30) == 1


def test_it_gives_up_after_the_timeout_and_logs_where_it_is_told(library, nowhere, capfd):
    lines = []
    log = ctypes.CFUNCTYPE(None, c_char_p, c_void_p)(lambda line, _: lines.append(line.decode()))
    library.declare(nowhere)
    library.set_log(log, None)
    library.set_timeouts(0.1, 0.0)
    assert library.poll(-1.0, byref(c_void_p())) == ERROR
    assert lines[0].startswith(f"waiting for {nowhere}")
    assert "call stepwire_set_timeouts" in lines[1]
    assert capfd.readouterr().err == ""


def test_poll_returns_while_the_server_has_not_answered(library):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        library.declare(f"ws://127.0.0.1:{silent.getsockname()[1]}")
        assert library.poll(0.0, byref(c_void_p())) == IDLE
        with silent.accept()[0] as connection:
            assert connection.recv(3) == b"GET"
            assert library.poll(0.0, byref(c_void_p())) == IDLE
    assert library.set_name("late") == ERROR
    assert b"call it before stepwire_serve or stepwire_poll" in library.error()


@pytest.mark.parametrize("link", ["shm", "ws"])
@pytest.mark.parametrize("mistake", ["destroy", "reply twice"])
def test_the_trainer_hears_why_a_client_left(closing, library, link, mistake):
    server, task = closing(BridgeServer(1, listen=address(link), timeout=30)), c_void_p()
    library.declare(server.addresses[0])
    resets = in_thread(lambda: [server.reset(), server.reset()])
    until(lambda: library.poll(0.0, byref(task)) == TASK)
    assert library.poll(-1.0, byref(c_void_p())) == IDLE  # it would wait for ever
    assert library.library.stepwire_reply(task) == OK
    if mistake == "destroy":
        library.close()
    else:
        assert library.library.stepwire_reply(task) == ERROR
    with pytest.raises(ClientLost, match="stepwire_destroy" if mistake == "destroy" else "twice"):
        resets.result(30)


@pytest.mark.parametrize("link", ["shm", "ws"])
def test_a_task_may_be_held_across_a_dropped_link(closing, library, capfd, link):
    server, task = closing(BridgeServer(1, listen=address(link), timeout=30)), c_void_p()
    proxy = closing(Proxy(server.addresses[0]))
    library.declare(proxy.address)
    reset = in_thread(server.reset)
    until(lambda: library.poll(0.0, byref(task)) == TASK)
    library.library.stepwire_info_int(task, b"held", ctypes.c_int64(1))
    proxy.hang_up()

    def idles_until(done):
        assert library.poll(0.0, byref(c_void_p())) == IDLE  # the reset is not given again
        return done

    until(lambda: idles_until("resumed the run" in capfd.readouterr().err))
    assert library.library.stepwire_reply(task) == OK
    until(lambda: idles_until(reset.done()))
    assert reset.result().infos == {0: {"held": 1}}


def test_a_handlers_exception_reaches_the_trainer(closing, spawn, tmp_path):
    source = """
        #include <stdexcept>
        #include <stepwire.h>
        int main() {
            stepwire_client* client = stepwire_create();
            stepwire_discrete(client, STEPWIRE_OBSERVATION, nullptr, 2);
            stepwire_discrete(client, STEPWIRE_ACTION, nullptr, 2);
            stepwire_handlers handlers{};
            handlers.reset = [](stepwire_task*, void*) {};
            handlers.step = [](stepwire_task*, void*) { throw std::runtime_error("no floor"); };
            return stepwire_serve(client, &handlers, nullptr);
        }
    """
    flags = [f"-I{HEADER.parent}", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lstepwire"]
    words = ["c++", "-x", "c++", "-", "-o", tmp_path / "throws", *flags]
    subprocess.run(words, input=source, text=True, check=True)
    server = closing(BridgeServer(1, listen=address("shm")))
    client = spawn(tmp_path / "throws", STEPWIRE_CONNECT=server.addresses[0])
    server.reset()
    with pytest.raises(BridgeError, match="no floor"):
        server.step([0])
    assert not server.supports("replay")
    server.close()
    assert client.wait(30) == 0


def test_the_library_and_the_csharp_bindings_have_the_headers_functions():
    def names(text):
        return set(re.findall(r"\b(stepwire_\w+)\(", text))

    declared = names(HEADER.read_text())
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", BUILD / "libstepwire.so"])
    assert set(re.findall(r" T (\w+)", symbols.decode())) == declared
    bound = names((ROOT / "clients/csharp/Stepwire.cs").read_text())
    assert bound == declared - {"stepwire_serve", "stepwire_set_log"}


# What follows sends the sanitized probe, which has one env, what no server should.

RESET = {"type": "reset", "seq": 2}
ACTIONS = [{"dtype": "<f4", "data": bytes(8)}, {"dtype": "<i8", "data": bytes(8)}]
STEP = {"type": "step", "seq": 2, "autoreset": True, "actions": ACTIONS}
CHUNK = STEP | {"type": "chunk", "length": 1, "reset_if": b"\4", "seeds": [1]}
CALL = {"type": "call", "seq": 2, "op": "call", "name": "render", "envs": [0]}


def step_frame(length=0, into=b""):
    head = struct.pack("<4xIQ????B4s4s", length, 2, True, False, False, into, 1, b"<f4", b"<i8")
    return head + into + bytes(16)


@contextlib.contextmanager
def after_a_reset(link):
    options = parse_options(num_envs=1)
    settings = RunSettings(options, RunSpaces(options), bytes(16))
    harness = Harness(shlex.join([*PROBE, "serve"]), Address.parse(address(link)), 30, settings)
    with contextlib.closing(harness):
        peer = harness.session("columns", "digest", "replay")
        peer.link.send(frame(RESET | {"seq": 1}))
        peer.next("a result")
        yield harness, peer


BAD = {
    "short": (b"\1\0", "cut short"),
    "long header": (struct.pack("<I", 2**32 - 1) + b"\x80", "cut short"),
    "not msgpack": (b"\1\0\0\0\xc1", "not msgpack"),
    "deep": (struct.pack("<I", 100_001) + b"\x91" * 100_000 + b"\0", "nested more than 512"),
    "claims a long list": (b"\5\0\0\0\xdd\xff\xff\xff\xff", "not msgpack"),
    "escape": (frame(RESET | {"type": "\x1b[2J"}), r"'\u001b[2J' in place of a request"),
    "seq": (frame(RESET | {"seq": 9}), "out of order"),
    "ops": (frame(RESET | {"ops": b""}), "a byte per env"),
    "op": (frame(RESET | {"ops": b"\3"}), "other than 0, 1 and 2"),
    "seeds": (frame(RESET | {"seeds": []}), "an entry for each env"),
    "seed": (frame(RESET | {"seeds": [-1]}), "in place of a count"),
    "columns": (frame(STEP | {"actions": ACTIONS[:1]}), "a column for each leaf"),
    "chunk": (frame(CHUNK | {"length": 2**61}), "cut short"),
    "env": (frame(CALL | {"envs": [1]}), "unknown env"),
    "frame": (step_frame()[:-1], "cut short"),
    "frame's length": (step_frame(2**32 - 1), "cut short"),
    "offsets": (frame(RESET | {"into": [0]}), "an offset for each leaf"),
    "into": (step_frame(into=struct.pack("<5Q", *[2**64 - 4] * 5)), "outside its shared memory"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_malformed_request_ends_it_with_a_reason(name):
    with after_a_reset("shm") as (harness, peer):
        peer.link.send(BAD[name][0])
        assert harness.exit_status("a malformed request") == 1, harness.output()
        assert "is not a working stepwire server" in harness.output()
        assert BAD[name][1] in harness.output()


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (RESET | {"generators": [bytes(9)]}, b"only 9 bytes were saved"),
        (RESET | {"generators": [bytes(17)]}, b"read 16 of the 17 bytes"),
        (RESET | {"generators": [[1]]}, b"another kind of client"),
        (STEP | {"actions": [{"dtype": "<c8", "data": bytes(16)}] * 2}, b"the dtype '<c8'"),
    ],
)
def test_what_the_env_cannot_use_is_a_failure(request_, message):
    with after_a_reset("ws") as (_, peer):
        peer.link.send(frame(request_))
        assert message in bytes(peer.next("a failure")[0])


def test_no_damaged_request_trips_the_sanitizers():
    chance, statuses = random.Random(0), set()
    options = [{"start": {"$": "array", "dtype": "<f8", "shape": [1], "data": bytes(8)}}]
    reset = RESET | {"seeds": [1], "options": options, "generators": [bytes(16)], "ops": b"\2"}
    messages = [*map(frame, (reset, STEP, CHUNK, CALL)), step_frame(), step_frame(1) + b"\4\x91\1"]
    for message in map(bytearray, messages * 8):
        message[chance.randrange(4, len(message))] = chance.randrange(256)
        with after_a_reset("ws") as (harness, peer):
            peer.link.send(bytes(message))
            with contextlib.suppress(Fault):
                peer.next("an answer")
                peer.dismiss("done")
            statuses.add(harness.exit_status("a damaged request"))
            assert statuses <= {0, 1}, harness.output()
    assert statuses == {0, 1}
