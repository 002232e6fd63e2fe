"""A host's event loop."""

import contextlib
import errno
import logging
import time
from collections.abc import Callable

from stepwire._errors import AddressInUse, BridgeError
from stepwire._links import websocket
from stepwire._links.poller import TICK, Poller
from stepwire.launch._serving.pool import Pool
from stepwire.launch._serving.processes import Processes
from stepwire.launch._serving.runs import Runs
from stepwire.launch._serving.settings import HostSettings
from stepwire.launch._serving.visitors import Visitors

log = logging.getLogger("stepwire")

# However many events there are, it looks at all its clients only this often.
_LEAST_BETWEEN_LOOKS = 0.01


def serve(settings: HostSettings, must_stop: Callable[[], bool]) -> None:
    """Serve trainers until `must_stop`, and then end every client."""
    with contextlib.ExitStack() as parts:
        poller = Poller()
        parts.callback(poller.close, 0.25)
        # A warm client that has been lost keeps its place until it has gone.
        processes = Processes(settings.max_clients + 2 * settings.warm, poller)
        parts.callback(processes.close)
        # Trainers hear of the end before their clients leave, so they order no replacements here.
        runs = parts.enter_context(contextlib.closing(Runs(settings, Pool(settings, processes))))
        visitors = parts.enter_context(contextlib.closing(Visitors(settings, poller, runs)))
        try:
            listener = websocket.listen_for_sockets(settings.address, poller, visitors.adopt)
        except OSError as error:
            kind = AddressInUse if error.errno == errno.EADDRINUSE else BridgeError
            raise kind(
                f"Cannot listen on {settings.address}: {error}. Give --listen another address."
            ) from None
        parts.callback(listener.close)
        log.info(
            "Serving %s at %s, with room for %d envs.",
            *(settings.env, listener.address, settings.max_envs),
        )
        next_look, is_busy = 0.0, False
        while not must_stop():
            is_busy |= poller.poll(_LEAST_BETWEEN_LOOKS if is_busy else TICK)
            if (now := time.monotonic()) >= next_look:
                next_look, is_busy = now + _LEAST_BETWEEN_LOOKS, False
                poller.check_timers(now)
                visitors.look(now)
                runs.look(now)
