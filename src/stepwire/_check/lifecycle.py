"""The rules about how a client comes and goes."""

import secrets

from stepwire._check.context import CheckContext
from stepwire._check.peer import Peer
from stepwire._check.rollout import Rollout
from stepwire._check.verdicts import Fault, NotSupported
from stepwire._errors import OptionError, ProtocolError, Topic
from stepwire._wire import auth
from stepwire._wire import messages as m
from stepwire._wire.features import MODES


def join(context: CheckContext) -> str:
    peer = context.harness.new_connection()
    context.native = peer.native
    if peer.native and peer.join.proof:
        raise Fault("it sent a `proof` though STEPWIRE_TOKEN was empty, which a server refuses")
    try:
        context.harness.seat(peer)
    except OptionError as error:
        said = str(error).replace("state_keys", "--state-keys").replace("image_key", "--image-key")
        raise Fault(said) from None
    except ProtocolError as fault:
        if peer.native:
            raise
        if fault.topic not in (Topic.SHAPES, Topic.DTYPES):
            raise Fault(f"it offered no subprotocol, so it is read as PlugRL: {fault}") from None
        context.features = frozenset(MODES[:1])
        return "PlugRL"  # the first run meets the fault again, and reports it under its own rule
    context.features = peer.features
    if not context.modes:
        raise Fault(f"it cannot be stepped, since `features` has none of {', '.join(MODES)}")
    size = peer.dialect.size
    return f"{peer.dialect.name}, {size} env{'s' * (size > 1)}"


def _present(context: CheckContext) -> Peer:
    """A connection in whatever state can be had, so that other faults do not show here."""
    harness = context.harness
    return harness.session() if context.first or context.native else harness.new_connection()


def resync(context: CheckContext) -> None:
    harness, old = context.harness, _present(context)
    if context.first and not context.native:  # so that it holds a feedback, which it must drop
        Rollout(old, context.first.mode).abandon_step()
    old.dismiss("resync")
    new = harness.next_connection("a new connection after a resync")
    if new.native and (new.join.id == old.join.id or new.join.run is not None):
        raise Fault("it came back with its old `id`, or with a `run`")
    if context.first:
        Rollout(harness.seat(new), context.first.mode).begin().step()
    elif new.native:
        harness.seat(new)
    harness.can_resync = True


def _expect_exit(context: CheckContext, after: str, success: bool) -> None:
    status = context.harness.exit_status(after)
    if (status == 0) != success:
        raise Fault(f"it exited with status {status} after {after}")


def stop(context: CheckContext) -> None:
    _present(context).dismiss("done")
    _expect_exit(context, "a stop", True)


def retry(context: CheckContext) -> None:
    harness = context.harness
    harness.start()
    # A refused connection could not be seen from here. This is what a tunnel makes of one.
    harness.cut_first_connection()
    peer = harness.next_connection("a second connection after the first was closed")
    if peer.native:
        peer.dismiss("wait")
        peer = harness.next_connection("a new connection after a stop with the code wait")
    if context.first:
        harness.seat(peer)


def lost_link(context: CheckContext) -> None:
    context.harness.cut(context.rollout().peer)
    _expect_exit(context, "its link closed without a stop", False)


def refusal(context: CheckContext) -> None:
    for code in ("full", "refused"):
        context.harness.new_connection().dismiss(code)
        _expect_exit(context, f"a stop with the code {code}", code == "full")


def token(context: CheckContext) -> None:
    harness, secret = context.harness, secrets.token_urlsafe(24)
    harness.start(secret)
    peer = harness.next_connection()
    if not (peer.join.proof if peer.native else peer.authorization):
        raise NotSupported("it sent nothing for STEPWIRE_TOKEN, so a server with one refuses it")
    if not peer.native:
        if not auth.accepts_api_key(secret, peer.authorization):
            raise Fault("its Authorization header is not 'Api-Key ' and the token")
        return
    if not auth.accepts(secret, b"client", peer.exchange.nonces, peer.join.proof):
        raise Fault("its proof is wrong")
    if not _serves(harness.seat(peer, token=secret)):
        raise Fault("it would not serve a server whose proof was right")
    if harness.can_resync and context.first:
        peer.dismiss("resync")
    else:
        harness.start(secret)
    if _serves(harness.seat(harness.next_connection(), token=secret[::-1])):
        raise Fault("it served a server whose proof was wrong")


def _serves(peer: Peer) -> bool:
    """Whether it answers a reset at all, rightly or wrongly."""
    peer.send(m.Reset())
    try:
        return type(m.unpack_message(m.FROM_CLIENT, peer.next("an answer"))) is not m.Leave
    except ProtocolError:
        return True
    except Fault:
        return False
