"""Keeps the slots of one env's agents together, from the first client that has any."""

from stepwire._errors import BridgeError, IncompatibleClient
from stepwire.server._client_info import ClientInfo
from stepwire.server._options import Options
from stepwire.server._state import Core, NoRoom


class Grouping:
    """It owns how many slots make one env, which only a client can tell.

    A launcher divides the slots before that is known. If it has cut an env in two, or counted
    envs where there are more slots, its clients are started again.
    """

    def __init__(self, options: Options, core: Core) -> None:
        self._options, self._core = options, core
        listed = options.launcher and options.launcher.num_envs
        whole = listed and options.num_envs % listed == 0
        self._launched_for = options.num_envs // listed if listed and whole else 1
        self._known: int | None = None
        self.must_relaunch = False

    @property
    def slots_per_env(self) -> int:
        return self._known or self._launched_for

    def check(self, client: ClientInfo, first_slot: int | None) -> None:
        count = len(client.agents or (None,))
        if count > 1 and self._known is None and not self._core.seats:
            self._learn(count)
        if self._known not in (None, count):
            raise IncompatibleClient(f"the run's envs have {self._known} agents, unlike its own")
        if (first_slot or 0) % count and self._known:
            if not self._options.launcher or self._launched_for == count:
                raise IncompatibleClient(
                    f"its first slot is {first_slot}, but each env takes a slot for each of its "
                    f"{count} agents. Make it a multiple of {count}"
                )
            self.must_relaunch = True
        if self.must_relaunch:
            raise NoRoom("the clients are being started again, each with whole envs", code="done")

    def _learn(self, count: int) -> None:
        options, total = self._options, self._options.num_envs
        if options.counts_envs:
            self.must_relaunch = total > 1
            options.num_envs = total * count
            self._core.resize(options.num_envs)
        elif total % count:
            reason = (
                f"num_envs is {total}, but each env takes a slot for each of its {count} agents. "
                f"Make num_envs a multiple of {count}, such as {-(-total // count) * count}"
            )
            self._core.fail(BridgeError(f"{reason}."))
            raise IncompatibleClient(reason)
        self._known = count

    def relaunched(self) -> None:
        self.must_relaunch, self._launched_for = False, self.slots_per_env
