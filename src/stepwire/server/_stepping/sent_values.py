"""Checks the trainer's options and calls, and puts their values in their form on the wire."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

from stepwire._errors import BridgeError
from stepwire._wire import messages as m
from stepwire._wire import values
from stepwire._wire.private_names import private_name


def pack_value(name: str, value: Any, codec: values.Codec) -> Any:
    try:
        return codec.pack(value)
    except values.CannotTravel as error:
        advice = (
            "Send something that can."
            if codec.trusted
            else "Only Local's own clients take pickles, so use numbers, text, arrays, and lists "
            "or dicts of them."
        )
        raise TypeError(f"{name} cannot be sent: {error}. {advice}") from None


def check_options(options: Any, num_envs: int) -> Sequence[Any]:
    """One for each slot."""
    if options is None or isinstance(options, Mapping):
        return [options] * num_envs
    if not isinstance(options, Sequence) or len(options) != num_envs:
        raise ValueError(f"options must be a dict, or a list with one for each of {num_envs} slots")
    return options


def check_call(op: str, name: str, keywords: Iterable[Any], layer: str | None) -> None:
    if layer not in (None, *get_args(m.Layer)):
        raise ValueError(f"layer must be 'outermost', 'innermost' or None, not {layer!r}")
    if op not in m.CALL_OPS:
        raise ValueError(f"op must be one of {', '.join(m.CALL_OPS)}, not {op!r}")
    for what, text in [("an attribute's name", name), *(("a keyword", key) for key in keywords)]:
        if not isinstance(text, str):
            raise TypeError(f"{what} must be a str, not a {type(text).__name__}")
        if not m.is_unicode(text):
            raise ValueError(f"{what} must be valid Unicode, and {text!a} is not")


def check_reachable(op: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """For a client that is not trusted, and would refuse the call itself."""
    if private := private_name(op, name, args, kwargs):
        raise BridgeError(
            f"'{private}' begins with an underscore, so it is private, and only Local's own "
            "clients let it be reached. Give the env a public method or property for it."
        )
