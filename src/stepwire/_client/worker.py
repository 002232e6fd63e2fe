"""Turns each request into its reply, whatever the envs do."""

import time
import traceback
from typing import Any

from stepwire._client.envs import Envs
from stepwire._client.replies import Framed
from stepwire._errors import BridgeError
from stepwire._wire import messages as m
from stepwire._wire import values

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
    if request.name.startswith("_") and request.op != "wrapped":
        raise BridgeError(f"'{request.name}' begins with an underscore, so it is private")
    args = values.unpack_each(request.args, envs.depth)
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
    outcome = envs.reply.outcome() if isinstance(request, (m.Step, m.Chunk)) else {}
    return m.Failure(
        seq=request.seq,
        env=envs.at,
        message=text(str(error) if ours else f"{type(error).__name__}: {error}"),
        traceback="" if ours else text(traceback.format_exc()),
        missing_attribute=isinstance(request, m.Call) and isinstance(error, AttributeError),
        **outcome,
    )
