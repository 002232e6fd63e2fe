"""The native dialect's messages and their framing. docs/protocol.md is the specification."""

import struct
from collections.abc import Sequence
from itertools import compress, count
from operator import or_
from typing import Any, Literal, TypeAlias, get_args

import msgspec

from stepwire._errors import ProtocolError, Topic
from stepwire._wire.arrays import Buffer, decode

VERSION = 1
MAX_HELLO_BYTES = 4 << 10
SUBPROTOCOL = "stepwire.v1"
# The reason with which a link is closed when the run has failed. A WebSocket has a code for it.
SERVER_ERROR = "stepwire-server-error"

# What one env does in a step.
SKIP, STEP, RESET = 0, 1, 2
# When an env is reset at the end of a chunk.
IF_TERMINATED, IF_TRUNCATED, ALWAYS = 1, 2, 4

StopCode: TypeAlias = Literal["done", "full", "refused", "resync", "wait"]
CallOp: TypeAlias = Literal["get", "has", "set", "set_outer", "call", "get_or_call", "wrapped"]
CALL_OPS = get_args(CallOp)
Layer: TypeAlias = Literal["outermost", "innermost"]
SETS = ("set", "set_outer")
METHOD_CALLS = ("call", "get_or_call")  # the ops that run a method if the name is one
NO_AGENTS = msgspec.Raw(msgspec.msgpack.encode({"ids": []}))


def saved_states_field() -> Any:
    """What envs have saved of themselves before a reset or a call, under the protocol's key."""
    return msgspec.field(default=None, name="generators")


class Message(msgspec.Struct, tag_field="type", tag=str.lower, omit_defaults=True):
    pass


class Hello(Message):
    versions: list[int]
    nonce: bytes


class Challenge(Message):
    version: int
    nonce: bytes


class Join(Message):
    id: bytes
    num_envs: int
    # Left undecoded until the proof has been checked.
    observation_space: msgspec.Raw
    action_space: msgspec.Raw
    features: list[str]
    proof: bytes = b""
    first_slot: int | None = None
    run: bytes | None = None
    name: str = ""
    machine: str = ""
    pid: int = 0
    render_mode: str | None = None
    metadata: msgspec.Raw = msgspec.Raw()
    varied: list[str] = []  # "observation" and "action", if its envs' bounds differ
    notices: list[str] = []
    notices_of_loss: list[str] = []  # for a trainer that would replace it
    child_proof: bytes = b""
    agents: msgspec.Raw = NO_AGENTS
    runs_on: dict[str, str] = {}  # its platform, and its versions of numpy and Gymnasium
    used: bool | None = None  # whether these envs have served before, if it says
    remade: bool = False  # whether other envs have served in its process before them


class Welcome(Message):
    run: bytes
    features: list[str]
    max_message_bytes: int
    max_depth: int
    proof: bytes = b""
    parent_proof: bytes = b""


class Watch(Message):
    proof: bytes = b""


class Status(Message):
    figures: dict[str, Any]
    proof: bytes = b""


class Stop(Message):
    code: StopCode
    reason: str


class Leave(Message):
    reason: str = ""


class ActionArray(msgspec.Struct):
    """The actions for one fixed leaf. The shape follows from the space."""

    dtype: str
    data: bytes


class Request(Message, kw_only=True):
    seq: int = 0


class Advance(Request, kw_only=True):
    """A request that is answered with observations."""

    ops: bytes | None = None
    into: list[int] | None = None
    quiet: bool = False
    spin: bool = False


class Reset(Advance):
    seeds: list[Any] | None = None
    options: list[Any] | None = None
    saved_states: list[Any] | None = saved_states_field()
    keywords: dict[str, Any] | None = None  # passed to each env, even if it has no seed or options
    logbooks: list[bytes | None] | None = None


class Step(Advance):
    actions: list[ActionArray | list[Any]]
    autoreset: bool


class Chunk(Advance):
    actions: list[ActionArray | list[Any]]
    length: int
    reset_if: bytes
    seeds: list[Any] | None = None
    success_keys: tuple[str, ...] = ()  # of the infos, to be read at each sub-step
    every_step: bool = False  # each sub-step's observation and info is wanted


class Call(Request):
    op: CallOp
    name: str
    envs: list[int]
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    saved_states: list[Any] | None = saved_states_field()
    quiet: bool = False
    layer: Layer | None = None  # by default, the outermost that has the attribute
    watched: bool = False  # the reply is to say whether it has changed an env


class Rebuild(Request):
    envs: list[int]
    global_seeds: list[int | None] = []  # for each of those, of its own global generators


class Table(Message, kw_only=True):
    """Tells a client of a new table, whose descriptors come with it. It has no answer."""

    clients: int
    dtypes: list[str]  # of the actions
    autoreset: bool = False
    length: int = 0  # of a chunk; 0 for steps
    success_keys: tuple[str, ...] = ()
    spin: bool = False
    info_bytes: int  # the room for one row
    final_bytes: int
    at: dict[str, int]  # by column, where the client's part begins
    actions: list[int]  # the same, for each leaf
    observations: list[int]
    into: list[int] | None = None  # in the memory for batches, before the request's shift


class Fingerprint(msgspec.Struct, omit_defaults=True):
    """Of an env that has just been reset: digests of what has changed since it was made."""

    env: int
    own: dict[str, int] = {}
    shared: dict[str, int] = {}  # of what belongs to its process
    unseen: str = ""  # a part of it that has no digest, so that the rest proves nothing
    logbook: bytes = b""  # what is to be added to all that it has sent here before


class Final(msgspec.Struct):
    env: int
    observation: Any
    info: Any = {}


class AgentEnd(msgspec.Struct):
    """The end of an agent that was not there for the whole of its env's episode."""

    env: int  # its slot, counted from the client's first
    terminated: bool
    truncated: bool
    steps: int


class Compressed(msgspec.Struct):
    lz4: int


class Earlier(msgspec.Struct, omit_defaults=True):
    """Of a chunk's sub-steps before the last: a row for each, the first env's first."""

    successes: bytes = b""
    observations: list[bytes | int | Compressed | list[Any] | None] = []
    buffers: list[bytes] = []  # in place of raw ones
    infos: list[Any] = []


class Outcome(Message, kw_only=True):
    """Rewards and flags: a row per env, a column per sub-step."""

    seq: int
    rewards: bytes = b""
    terminated: bytes = b""
    truncated: bytes = b""
    seconds: float = 0.0


class Result(Outcome, kw_only=True):
    observations: list[bytes | int | Compressed | list[Any] | None] = []
    infos: list[Any] | None = None
    finals: list[Final] | None = None
    earlier: Earlier | None = None
    digests: bytes = b""
    saved_states: list[tuple[int, Any]] | None = saved_states_field()
    fingerprints: list[Fingerprint] | None = None
    errors: list[tuple[int, str]] | None = None
    agent_ends: list[AgentEnd] | None = None
    others: list[tuple[int, Any]] | None = None
    dropped: list[str] | None = None
    notices: list[str] | None = None


class Failure(Outcome, kw_only=True):
    message: str
    env: int | None = None
    traceback: str = ""
    missing_attribute: bool = False
    error: dict[str, Any] = {}  # the env's exception, as env_errors describes it
    carried_out: int | None = None  # for how many of a call's envs
    agent_ends: list[AgentEnd] | None = None
    saved_states: list[tuple[int, Any]] | None = saved_states_field()
    changed: bool | None = None


class Returned(Message):
    seq: int
    values: list[Any]
    methods: list[int] = []
    only_read: bool = False  # a get_or_call found no method
    ran_setter: bool = False  # a set ran code of the env's
    changed: bool | None = None  # whether a watched call has changed an env, if that is known
    saved_states: list[tuple[int, Any]] | None = saved_states_field()
    notices: list[str] | None = None
    seconds: float = 0.0


FROM_STRANGER: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(Hello | Join | Watch)
FROM_CLIENT: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(
    Result | Failure | Returned | Leave
)
FROM_SERVER: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(
    Challenge | Welcome | Status | Stop | Table | Reset | Step | Chunk | Call | Rebuild
)
ANYTHING = msgspec.msgpack.Decoder()

to_msgpack = msgspec.msgpack.Encoder().encode
_LENGTH = struct.Struct("<I")
_pack_length, _unpack_length = _LENGTH.pack, _LENGTH.unpack_from


def pack_message(message: Message) -> bytes:
    """The header with its length before it. Any raw buffers follow."""
    header = to_msgpack(message)
    return _pack_length(len(header)) + header


def split(parts: Sequence[Buffer]) -> tuple[Buffer, Sequence[Buffer]]:
    """A message's header, and the pieces of what follows it."""
    first = parts[0]
    try:
        end = 4 + _unpack_length(first)[0]
    except struct.error:
        end = 5
    if end == len(first):
        return first[4:], parts[1:]
    if end > len(first):
        raise ProtocolError("malformed message: it must begin with its header's length")
    view = memoryview(first)
    return view[4:end], [view[end:], *parts[1:]]


def unpack_message(decoder: msgspec.msgpack.Decoder[Any], parts: Sequence[Buffer]) -> Any:
    """A message's header, decoded."""
    return decode(decoder, split(parts)[0])


def is_unicode(text: str) -> bool:
    """False if it has a lone surrogate, which msgpack cannot carry."""
    return text.encode(errors="replace").decode() == text


def as_unicode(text: str) -> str:
    """With each lone surrogate written as an escape, for text that is only shown."""
    return text.encode(errors="backslashreplace").decode()


def ops_of(request: Advance, size: int) -> bytes:
    """What each of a client's envs does in the request."""
    return request.ops or bytes([RESET if isinstance(request, Reset) else STEP]) * size


def class_name(kind: type) -> str:
    """For a "wrapped" call. Only the top package, since libraries move their classes about."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"


def length_of(request: Request) -> int:
    """How many sub-steps a request's answer has."""
    return request.length if type(request) is Chunk else 1


def check_flags(flags: bytes) -> None:
    if flags.strip(b"\0\1"):
        raise ProtocolError("`terminated` and `truncated` must hold only 0 and 1", Topic.DTYPES)


def must_reset(rule: int, terminated: bool, truncated: bool) -> bool:
    return bool(rule & (ALWAYS | IF_TERMINATED * terminated | IF_TRUNCATED * truncated))


def due_for_reset(request: Advance, terminated: bytes, truncated: bytes) -> list[int]:
    """The envs that a client resets by itself before it answers with these flags."""
    if type(request) is Step and request.autoreset:
        due = list(compress(count(), map(or_, terminated, truncated)))
    elif type(request) is Chunk:
        spans = (slice(at, at + request.length) for at in range(0, len(terminated), request.length))
        due = [
            env
            for env, (rule, span) in enumerate(zip(request.reset_if, spans, strict=True))
            if must_reset(rule, 1 in terminated[span], 1 in truncated[span])
        ]
    else:
        return []
    ops = request.ops
    return due if ops is None else [env for env in due if ops[env] != SKIP]
