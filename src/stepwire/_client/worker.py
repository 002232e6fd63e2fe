"""Turns each request into its reply, whatever the envs do."""

import inspect
import time
import traceback
from functools import partial
from typing import Any

from stepwire._client.envs import Envs
from stepwire._client.replies import Framed
from stepwire._errors import BridgeError
from stepwire._wire import messages as m

_clock = time.perf_counter


def run(envs: Envs, request: Any, memory: Any, limit: int) -> Framed:
    started, reply, kind = _clock(), envs.reply, type(request)
    envs.at = None
    try:
        if kind is m.Call:
            returned = _call(envs, request)
            returned.seconds = _clock() - started
            framed: Framed = m.frame(returned), ()
        else:
            reply.begin(request.length if kind is m.Chunk else 1, request.into, memory)
            envs.advance(request)
            generators = envs.attest(request) if envs.digested else None
            framed = reply.finish(request, _clock() - started, generators)
        envs.at = None
        message, buffers = framed
        size = len(message) + sum(map(len, buffers)) if buffers else len(message)
        if size > limit:
            raise BridgeError(
                f"its reply has {size} bytes, past the limit of {limit}. Raise the server's "
                "max_message_bytes, or give each client fewer envs"
            )
    except Exception as error:
        return m.frame(_failure(envs, request, error, limit)), ()
    if kind is not m.Call:
        reply.delivered()
    return framed


def _call(envs: Envs, request: m.Call) -> m.Returned:
    codec = envs.codec
    if request.name.startswith("_") and request.op != "wrapped" and not codec.trusted:
        raise BridgeError(f"'{request.name}' begins with an underscore, so it is private")
    kwargs = {name: codec.unpack(value) for name, value in request.kwargs.items()}
    returned = m.Returned(request.seq, [], [])
    for index, value in enumerate(envs.call(request, codec.unpack_each(request.args), kwargs)):
        envs.at = request.envs[index]
        if request.op == "get" and _is_method(value, codec.trusted):
            returned.methods.append(index)
            value = None
        returned.values.append(codec.pack(value))
    returned.notices = envs.reply.notices.unsent or None
    return returned


def _is_method(value: Any, trusted: bool) -> bool:
    """Whether the trainer gets a function that calls it here, and not the value itself."""
    return inspect.isroutine(value) or isinstance(value, partial) if trusted else callable(value)


def _failure(envs: Envs, request: m.Request, error: Exception, limit: int) -> m.Failure:
    def text(whole: str) -> str:
        return whole[-min(limit // 16, 1 << 16) :].encode(errors="backslashreplace").decode()

    ours = isinstance(error, BridgeError)
    # Envs before the one that raised may have finished episodes.
    outcome = envs.reply.outcome() if isinstance(request, (m.Step, m.Chunk)) else {}
    return m.Failure(
        seq=request.seq,
        env=envs.at,
        message=text(str(error) if ours else f"{type(error).__name__}: {error}"),
        traceback="" if ours else text(traceback.format_exc()),
        missing_attribute=isinstance(request, m.Call) and isinstance(error, AttributeError),
        **outcome,
    )
