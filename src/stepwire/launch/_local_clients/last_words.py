"""Why a client is ending, as its report holds it: a text, and the error that its env raised."""

import msgspec

from stepwire._errors import BridgeError
from stepwire._processes.board import WORDS_LIMIT
from stepwire._wire.env_errors import describe_error, make_error
from stepwire._wording import printable

_TEXT_LIMIT = 20_000


def pack(text: str, error: Exception | None) -> bytes:
    shown = printable(text, _TEXT_LIMIT, lines=True).encode()[-WORDS_LIMIT // 2 :]
    # The trainer decides whether to load the pickles among these.
    description = describe_error(error, True, WORDS_LIMIT // 4) if error else {}
    return shown + b"\0" + msgspec.msgpack.encode(description)


def text_of(words: bytes) -> str:
    return printable(words.partition(b"\0")[0].decode(errors="replace"), WORDS_LIMIT, lines=True)


def error_of(words: bytes, trusted: bool, message: str, slots: range) -> BridgeError:
    """With that message. If the env has raised, it is a RemoteError of the same class."""
    try:
        description = msgspec.msgpack.decode(words.partition(b"\0")[2], type=dict[str, object])
    except msgspec.MsgspecError:  # it had no time to say
        description = {}
    return (
        make_error(description, trusted, message, "", slots)
        if description
        else BridgeError(message)
    )
