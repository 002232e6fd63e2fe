"""What `Local`, `Ray` and `OpenSandbox` share: dividing a run into a job for each client."""

from collections.abc import Mapping
from typing import Any

from stepwire._client.making import EnvSource, check_source
from stepwire._launcher import Launcher, LaunchSpec, Share
from stepwire._links.address import Address
from stepwire._numbers import check_number
from stepwire.launch._environ import Environ, Variables
from stepwire.launch._jobs import Job


class EnvLauncher(Launcher):
    """A launcher whose clients are stepwire's own, and are sent the env's factory."""

    makes_token = False

    def __init__(
        self,
        env: EnvSource,
        clients: int | None,
        env_kwargs: Mapping[str, Any] | None,
        environ: Environ = None,
    ) -> None:
        check_number("clients", clients, 1, whole=True, optional=True)
        check_source(env)
        if not isinstance(env, str) and not callable(env):
            self.num_envs = len(env)
        self._env, self._clients, self._env_kwargs = env, clients, dict(env_kwargs or {})
        self._variables = Variables(environ)

    def _jobs(self, plan: LaunchSpec, address: Address, default_clients: int) -> list[Job]:
        """Jobs in slot order that dial `address`."""
        width = plan.slots_per_env
        total = plan.num_envs // width
        shares = plan.shares(self._clients or min(default_clients, total))
        if self.num_envs not in (None, total):
            raise ValueError(f"the launcher has {self.num_envs} factories, but num_envs is {total}")
        options = {
            "connect": str(address),
            "env_kwargs": self._env_kwargs,
            "token": plan.token,
            "keepalive": plan.keepalive,
            "connect_timeout": max(plan.reconnect_timeout, 10.0),
            "reconnect_timeout": plan.reconnect_timeout,
            "tls_ca": plan.tls_cert if address.scheme == "wss" else None,
            "curve_key": plan.curve_key if address.scheme == "tcp" else None,
        }
        return [
            Job(
                self._env_of(share, width),
                share.slots,
                dict(options),
                environ=self._variables.of(share, str(address)) | share.environ,
            )
            for share in shares
        ]

    def _env_of(self, share: Share, slots_per_env: int) -> EnvSource:
        if isinstance(self._env, str) or callable(self._env):
            return self._env
        return self._env[share.slots.start // slots_per_env : share.slots.stop // slots_per_env]
