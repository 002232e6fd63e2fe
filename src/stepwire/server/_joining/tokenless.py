"""Which of the peers that show no token are let in.

`insecure` does not open a launcher's slots to other users. Only a token does.
"""

from stepwire._errors import IncompatibleClient
from stepwire._links import owners
from stepwire._links.base import Link
from stepwire._options import Options


def check_tokenless(options: Options, link: Link, *, wants_slots: bool) -> None:
    """Raises IncompatibleClient to refuse the peer, or OSError if it has gone."""
    if wants_slots and options["launcher"]:
        if not owners.can_tell() or owners.stranger(link):
            raise IncompatibleClient(
                "the launcher did not start it, and it is not known to run as the trainer's user. "
                "To let it in, give it and the trainer the same STEPWIRE_TOKEN"
            )
    elif owners.can_tell() and not options["insecure"] and (who := owners.stranger(link)):
        raise IncompatibleClient(
            f"it belongs to {who}. Give it and the trainer the same STEPWIRE_TOKEN, or give the "
            "trainer insecure=True if you trust every user of this machine"
        )
