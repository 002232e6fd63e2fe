"""Turns each request into its reply, whatever the envs do."""

import time
import traceback
from collections.abc import Sequence
from typing import Any, TypeAlias

from stepwire._client.envs import Envs
from stepwire._errors import BridgeError
from stepwire._wire import messages as m
from stepwire._wire import values
from stepwire._wire.arrays import Buffer
from stepwire._wire.native import length_of

_clock = time.perf_counter

Framed: TypeAlias = tuple[bytes, Sequence[Buffer]]


def run(envs: Envs, request: Any, memory: Any, limit: int) -> Framed:
    started = _clock()
    reply: m.Reply
    buffers: Sequence[Buffer]
    envs.at = None
    try:
        if type(request) is m.Call:
            reply, buffers = _call(envs, request), ()
        else:
            reply_builder = envs.reply_builder
            reply_builder.begin(length_of(request), request.into, memory)
            envs.advance(request)
            reply, buffers = reply_builder.reply, reply_builder.finish(request)
            if envs.digested:
                envs.attest(request, reply)
        envs.at = None
        reply.seconds = _clock() - started
        header = m.frame(reply)
        size = len(header) + sum(map(len, buffers)) if buffers else len(header)
        if size > limit:
            raise BridgeError(
                f"its reply has {size} bytes, past the limit of {limit}. Raise the server's "
                "max_message_bytes, or give each client fewer envs"
            )
    except Exception as error:
        return m.frame(_failure(envs, request, error, limit)), ()
    return header, buffers


def _call(envs: Envs, request: m.Call) -> m.Returned:
    if request.name.startswith("_") and request.op != "wrapped":
        raise BridgeError(f"'{request.name}' begins with an underscore, so it is private")
    args = [values.unpack(value, envs.depth) for value in request.args]
    kwargs = {name: values.unpack(value, envs.depth) for name, value in request.kwargs.items()}
    results = envs.call(request, args, kwargs)
    methods = [i for i, value in enumerate(results) if request.op == "get" and callable(value)]
    packed = []
    for index, value in enumerate(results):
        envs.at = request.envs[index]
        packed.append(None if index in methods else values.pack(value, envs.depth))
    return m.Returned(request.seq, packed, methods)


def _failure(envs: Envs, request: m.Request, error: Exception, limit: int) -> m.Failure:
    def text(whole: str) -> str:
        return whole[-min(limit // 16, 1 << 16) :].encode(errors="backslashreplace").decode()

    ours = isinstance(error, BridgeError)
    # Envs before the one that raised may have finished episodes.
    outcome = envs.reply_builder.outcome if isinstance(request, (m.Step, m.Chunk)) else {}
    return m.Failure(
        seq=request.seq,
        env=envs.at,
        message=text(str(error) if ours else f"{type(error).__name__}: {error}"),
        traceback="" if ours else text(traceback.format_exc()),
        missing_attribute=isinstance(request, m.Call) and isinstance(error, AttributeError),
        **outcome,
    )
