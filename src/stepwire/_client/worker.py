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

Framed: TypeAlias = tuple[bytes, Sequence[Buffer]]


def run(envs: Envs, request: m.Request, memory: Any, limit: int) -> Framed:
    started = time.perf_counter()
    reply: m.Reply
    buffers: Sequence[Buffer] = ()
    envs.at = None
    try:
        if isinstance(request, m.Advance):
            envs.sheet.begin(length_of(request), request.into, memory)
            envs.advance(request)
            reply, buffers = envs.sheet.result(request)
            if envs.digested:
                envs.attest(request, reply)
        else:
            assert isinstance(request, m.Call)
            reply = _call(envs, request)
        envs.at = None
        reply.seconds = time.perf_counter() - started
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
    packed = [None if i in methods else values.pack(v, envs.depth) for i, v in enumerate(results)]
    return m.Returned(request.seq, packed, methods)


def _failure(envs: Envs, request: m.Request, error: Exception, limit: int) -> m.Failure:
    def text(whole: str) -> str:
        return whole[-min(limit // 16, 1 << 16) :].encode(errors="backslashreplace").decode()

    ours = isinstance(error, BridgeError)
    failure = m.Failure(
        seq=request.seq,
        env=envs.at,
        message=text(str(error) if ours else f"{type(error).__name__}: {error}"),
        traceback="" if ours else text(traceback.format_exc()),
        missing_attribute=isinstance(request, m.Call) and isinstance(error, AttributeError),
    )
    if isinstance(request, (m.Step, m.Chunk)):
        envs.sheet.fill(failure)  # envs before the one that raised may have finished episodes
    return failure
