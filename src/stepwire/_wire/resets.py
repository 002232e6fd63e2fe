"""The keywords with which an env's `reset` is called.

Libraries differ in whether they pass `seed=None` and `options=None` or leave them out. An env can
tell: it may require them, or have defaults of its own.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

PER_ENV = ("seed", "options")  # each env has its own value of these

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class ResetCall:
    """What an adapter gives `BridgeServer.reset` as its options, to choose the keywords too."""

    options: Any  # one, or one for each slot
    keywords: Mapping[str, Any]  # passed to every env, with its own seed and options if it has any
    vector_keywords: Mapping[str, Any] | None = None  # in their place, to a client's vector env


def as_given(given: Mapping[str, Any]) -> ResetCall:
    """The envs get just the keywords that the adapter's caller gave."""
    return ResetCall(
        given.get("options"), {key: None if key in PER_ENV else given[key] for key in given}
    )


def as_in_gymnasium(options: Any, given: Collection[str]) -> ResetCall:
    """Gymnasium's vector envs always pass both. `given` is the keywords of the caller."""
    for key in set(given).difference(PER_ENV):
        raise TypeError(f"reset() got an unexpected keyword argument '{key}'")
    return ResetCall(options, dict.fromkeys(PER_ENV), dict.fromkeys(given))


def arguments_of(keywords: Mapping[str, Any], seed: Any, options: Any) -> dict[str, Any]:
    """For one env."""
    own = zip(PER_ENV, (seed, options), strict=True)
    return {**keywords, **{key: value for key, value in own if value is not None}}


def with_signature_of(stock: Callable[..., Any]) -> Callable[[Method], Method]:
    """For a `reset` that takes `**given` to see what was left out. Env checkers read signatures."""

    def decorate(method: Method) -> Method:
        method.__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
        return method

    return decorate
