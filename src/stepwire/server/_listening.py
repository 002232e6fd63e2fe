"""Opens one of the server's addresses, or says why it cannot."""

import errno
import gc
from collections.abc import Callable

from stepwire import _links
from stepwire._errors import AddressInUse, BridgeError
from stepwire._links.address import Address
from stepwire._links.base import Link, LinkSettings, Listener, Receiver
from stepwire._links.poller import Poller


def listen(
    address: Address,
    poller: Poller,
    settings: LinkSettings,
    accept: Callable[[Link], Receiver],
    first_try: bool = True,
) -> Listener:
    try:
        return _links.listen(address, poller, settings, accept)
    except OSError as error:
        taken = error.errno == errno.EADDRINUSE
        if taken and first_try:
            gc.collect()  # a bridge that was dropped inside a cycle may have it
            return listen(address, poller, settings, accept, first_try=False)
        raise (AddressInUse if taken else BridgeError)(
            f"Cannot listen on {address}: "
            + ("it is in use. Stop the run that has it, or" if taken else f"{error}. To go on,")
            + " give listen another address."
        ) from None
