"""The rules about how a client comes and goes."""

import secrets

from stepwire._check.exam import Exam
from stepwire._check.peer import Peer
from stepwire._check.play import MODES, Play
from stepwire._check.verdicts import Fault, NotSupported
from stepwire._errors import ProtocolError
from stepwire._wire import auth
from stepwire._wire import messages as m
from stepwire._wire.plugrl_data import WrongKeys


def join(exam: Exam) -> str:
    peer = exam.bench.knock()
    exam.native = peer.native
    if peer.native and peer.join.proof:
        raise Fault("it sent a `proof` though STEPWIRE_TOKEN was empty, which a server refuses")
    try:
        exam.bench.seat(peer)
    except WrongKeys as error:
        said = str(error).replace("state_keys", "--state-keys").replace("image_key", "--image-key")
        raise Fault(said) from None
    except Fault as fault:
        if peer.native:
            raise
        if fault.rule not in ("shapes", "dtypes"):
            raise Fault(f"it offered no subprotocol, so it is read as PlugRL: {fault}") from None
        exam.features = frozenset(MODES[:1])
        return "PlugRL"  # the first run meets the fault again, and reports it under its own rule
    exam.features = peer.features
    if not exam.modes:
        raise Fault(f"it cannot be stepped, since `features` has none of {', '.join(MODES)}")
    size = peer.dialect.size
    return f"{peer.dialect.name}, {size} env{'s' * (size > 1)}"


def _present(exam: Exam) -> Peer:
    """A connection in whatever state can be had, so that other faults do not show here."""
    bench = exam.bench
    return bench.session() if exam.first or exam.native else bench.knock()


def resync(exam: Exam) -> None:
    bench, old = exam.bench, _present(exam)
    if exam.first and not exam.native:  # so that it holds a feedback, which it must drop
        Play(old, exam.first.mode).abandon_step()
    old.dismiss("resync")
    new = bench.arrival("a new connection after a resync")
    if new.native and (new.join.id == old.join.id or new.join.run is not None):
        raise Fault("it came back with its old `id`, or with a `run`")
    if exam.first:
        Play(bench.seat(new), exam.first.mode).begin().step()
    elif new.native:
        bench.seat(new)
    bench.can_resync = True


def _expect_exit(exam: Exam, after: str, success: bool) -> None:
    status = exam.bench.exit_status(after)
    if (status == 0) != success:
        raise Fault(f"it exited with status {status} after {after}")


def stop(exam: Exam) -> None:
    _present(exam).dismiss("done")
    _expect_exit(exam, "a stop", True)


def retry(exam: Exam) -> None:
    bench = exam.bench
    bench.start()
    # A refused connection could not be seen from here. This is what a tunnel makes of one.
    bench.cut_first_connection()
    peer = bench.arrival("a second connection after the first was closed")
    if peer.native:
        peer.dismiss("wait")
        peer = bench.arrival("a new connection after a stop with the code wait")
    if exam.first:
        bench.seat(peer)


def lost_link(exam: Exam) -> None:
    exam.bench.cut(exam.play().peer)
    _expect_exit(exam, "its link closed without a stop", False)


def refusal(exam: Exam) -> None:
    for code in ("full", "refused"):
        exam.bench.knock().dismiss(code)
        _expect_exit(exam, f"a stop with the code {code}", code == "full")


def token(exam: Exam) -> None:
    bench, secret = exam.bench, secrets.token_urlsafe(24)
    bench.start(secret)
    peer = bench.arrival()
    if not (peer.join.proof if peer.native else peer.authorization):
        raise NotSupported("it sent nothing for STEPWIRE_TOKEN, so a server with one refuses it")
    if not peer.native:
        if not auth.accepts_api_key(secret, peer.authorization):
            raise Fault("its Authorization header is not 'Api-Key ' and the token")
        return
    if not auth.accepts(secret, b"client", peer.nonces, peer.join.proof):
        raise Fault("its proof is wrong")
    if not _serves(bench.seat(peer, token=secret)):
        raise Fault("it would not serve a server whose proof was right")
    if bench.can_resync and exam.first:
        peer.dismiss("resync")
    else:
        bench.start(secret)
    if _serves(bench.seat(bench.arrival(), token=secret[::-1])):
        raise Fault("it served a server whose proof was wrong")


def _serves(peer: Peer) -> bool:
    """Whether it answers a reset at all, rightly or wrongly."""
    peer.send(m.Reset())
    try:
        return type(m.unframe(m.FROM_CLIENT, peer.next("an answer"))) is not m.Leave
    except ProtocolError:
        return True
    except Fault:
        return False
