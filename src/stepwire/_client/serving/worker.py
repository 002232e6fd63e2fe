"""Turns each request into its reply, whatever the envs do."""

import inspect
import time
import traceback
from functools import partial
from typing import Any

from stepwire._client.serving.calls import Notes
from stepwire._client.serving.envs import Envs
from stepwire._client.serving.replies import IN_THE_TABLE, Encoded
from stepwire._client.serving.sheets import Sheet
from stepwire._errors import BridgeError
from stepwire._wire import messages as m
from stepwire._wire.env_errors import describe_error
from stepwire._wire.private_names import private_name

_clock = time.perf_counter
# With the methods that run them.
_ADVANCES: dict[Any, str] = {m.Step: "step", m.Reset: "reset", m.Chunk: "chunk"}


def run(
    envs: Envs,
    request: Any,
    memory: Any,
    limit: int,
    sheet: Sheet | None = None,
    spent: float = 0.0,
) -> Encoded:
    """`sheet` is the table's, if the request has come through that.

    `spent` is the seconds that the envs have worked on it already.
    """
    started, reply, kind = _clock() - spent, envs.reply, type(request)
    envs.at = None
    try:
        if kind in _ADVANCES:
            reply.begin(request.length if kind is m.Chunk else 1, request.into, memory, sheet)
            getattr(envs, _ADVANCES[kind])(request)
            saved_states = envs.put_digests(request) if envs.digested else None
            encoded = reply.finish(request, _clock() - started, saved_states)
            if encoded is IN_THE_TABLE:
                return encoded
        elif kind is m.Call:
            encoded = m.pack_message(_call(envs, request, started)), ()
        else:
            envs.rebuild(request)
            encoded = m.pack_message(m.Returned(request.seq, [], seconds=_clock() - started)), ()
        envs.at = None
        message, buffers = encoded
        size = len(message) + sum(map(len, buffers)) if buffers else len(message)
        if size > limit:
            raise BridgeError(
                f"its reply has {size} bytes, past the limit of {limit}. Raise the server's "
                "max_message_bytes, or give each client fewer envs"
            )
    except Exception as error:
        return m.pack_message(_failure(envs, request, error, limit)), ()
    if reply.announces and isinstance(request, m.Advance):
        reply.delivered()
    return encoded


def _call(envs: Envs, request: m.Call, started: float) -> m.Returned:
    codec, envs.notes = envs.codec, Notes()
    args = codec.unpack_each(request.args)
    kwargs = {name: codec.unpack(value) for name, value in request.kwargs.items()}
    if not codec.trusted and (private := private_name(request.op, request.name, args, kwargs)):
        raise BridgeError(f"'{private}' begins with an underscore, so it is private")
    returned = m.Returned(request.seq, [], [])
    for index, value in enumerate(envs.call(request, args, kwargs)):
        envs.at = request.envs[index]
        if request.op == "get" and _is_method(value, codec.trusted):
            returned.methods.append(index)
            value = None
        returned.values.append(None if request.quiet else codec.pack(value))
    notes = envs.notes
    returned.only_read = request.op == "get_or_call" and not notes.ran_code
    returned.ran_setter = request.op in m.SETS and notes.ran_code
    returned.saved_states, returned.changed = notes.saved_states or None, notes.changed
    returned.notices = envs.reply.notices.unsent or None
    returned.seconds = _clock() - started
    return returned


def _is_method(value: Any, trusted: bool) -> bool:
    """Whether the trainer gets a function that calls it here, and not the value itself."""
    return inspect.isroutine(value) or isinstance(value, partial) if trusted else callable(value)


def _failure(envs: Envs, request: m.Request, error: Exception, limit: int) -> m.Failure:
    def text(whole: str) -> str:
        return m.as_unicode(whole[-min(limit // 16, 1 << 16) :])

    ours = isinstance(error, BridgeError)
    message = str(error) if ours else f"{type(error).__name__}: {error}"
    if envs.advice:
        message, envs.advice = f"{message.rstrip('.')}. {envs.advice}", ""
    # Envs before the one that raised may have finished episodes.
    outcome = envs.reply.outcome() if isinstance(request, (m.Step, m.Chunk)) else {}
    if ends := envs.reply.take_agent_ends():
        outcome["agent_ends"] = ends
    if isinstance(request, m.Call):
        outcome = {
            "carried_out": envs.notes.carried_out,
            "saved_states": envs.notes.saved_states or None,
            "changed": envs.notes.changed,
        }
    return m.Failure(
        seq=request.seq,
        env=envs.at,
        message=text(message),
        error={} if ours else describe_error(error, envs.codec.trusted, min(limit // 16, 1 << 20)),
        traceback="" if ours else text(traceback.format_exc()),
        missing_attribute=isinstance(request, m.Call) and isinstance(error, AttributeError),
        **outcome,
    )
