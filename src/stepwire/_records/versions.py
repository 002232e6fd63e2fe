"""The refusal of a checkpoint whose format this release does not know."""

from stepwire._errors import BridgeError
from stepwire._wording import printable


def check_version(found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise BridgeError(
            f"The checkpoint has the format version {printable(found, 20)}, and this stepwire "
            f"reads versions up to {newest}. If a newer release wrote it, upgrade."
        )
