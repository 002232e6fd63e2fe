"""Has the run's launcher start its clients."""

from collections.abc import Sequence

from stepwire._launcher import LaunchSpec
from stepwire._links.address import Address
from stepwire._options import Options
from stepwire.server._clients import Clients
from stepwire.server._joining.admission import Admission


def launch(
    options: Options, addresses: Sequence[Address], admission: Admission, clients: Clients
) -> None:
    """All at once. Waiting for the first to tell its agents would double a slow env's start."""
    launcher, token, keys = options["launcher"], options["run_token"], options["link_settings"]
    if not launcher:
        return
    clients.plan = LaunchSpec(
        tuple(addresses),
        admission.num_envs,
        token.text,
        options["keepalive"],
        options["reconnect_timeout"],
        keys.tls_cert,
        keys.curve_key,
        admission.secret,
        token.is_made,
        admission.grouping.slots_per_env,
    )
    admission.grouping.launched()
    clients.fleet = launcher.start(clients.plan)
