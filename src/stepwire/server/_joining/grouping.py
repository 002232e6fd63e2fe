"""Keeps the slots of one env's agents together, from the first client that has any."""

from stepwire._errors import BridgeError, IncompatibleClient
from stepwire._options import Options
from stepwire.server._client_info import ClientInfo
from stepwire.server._clients import Clients
from stepwire.server._state import Core, NoRoom


class Grouping:
    """It owns how many slots make one env, which only a client can tell.

    A launcher divides the slots before that is known. If it has cut an env in two, or counted
    envs where there are more slots, its clients are started again.
    """

    def __init__(self, options: Options, core: Core, clients: Clients) -> None:
        self._options, self._core, self._clients = options, core, clients
        self._given = options["num_envs"]
        self._factories = listed = options["launcher"] and options["launcher"].num_envs
        self._implied = self._given // listed if listed and not self._given % listed else 1
        self._known: int | None = None
        self._turning_away = False  # the launcher's clients, which are to be started again

    @property
    def slots_per_env(self) -> int:
        return self._known or self._implied

    @property
    def must_relaunch(self) -> bool:
        # Clients round their share up, so some can fill the run before the others have come.
        plan, full = self._clients.plan, self._core.filled == self._core.num_envs
        first_slots = list(plan.first_slots) if plan and full else []
        cut = any(first % self.slots_per_env for first in first_slots)
        return self._turning_away or cut

    def check(self, client: ClientInfo, first_slot: int | None, settled: bool) -> None:
        """Until the run is `settled`, a client that has left binds no later one."""
        count, launcher = len(client.agents or (None,)), self._options["launcher"]
        if not (settled or self._core.seats or (launcher and self._known)):
            self._learn(count)
        if self._known not in (None, count):
            raise IncompatibleClient(f"the run's envs have {self._known} agents, unlike its own")
        if (first_slot or 0) % count and self._known:
            plan = self._clients.plan
            if settled or not plan or plan.slots_per_env == count:
                raise IncompatibleClient(
                    f"its first slot is {first_slot}, but each env takes a slot for each of its "
                    f"{count} agents. Make it a multiple of {count}"
                )
            self._turning_away = True
        if self._turning_away:
            raise NoRoom("the clients are being started again, each with whole envs", code="done")

    def _learn(self, count: int) -> None:
        if self._options["count_whole_envs"]:
            self._turning_away = count > 1 and self._given > 1
            self._core.resize(self._given * count)
        elif count > 1 and (advice := self._advice(count)):
            reason = (
                f"num_envs is {self._given}, but each env takes a slot for each of its {count} "
                f"agents. {advice}"
            )
            self._core.fail(BridgeError(f"{reason}."))
            raise IncompatibleClient(reason)
        self._known = count if count > 1 else None

    def _advice(self, count: int) -> str:
        """What to do if `num_envs` does not suit envs of that many agents."""
        if not self._factories and not self._given % count:
            return ""
        if self._factories:
            if self._given == self._factories * count:
                return ""
            advice = f"For these factories, make it {self._factories * count} or leave it out"
        else:
            enough = self._given + -self._given % count
            advice = f"Make num_envs a multiple of {count}, such as {enough}"
        one = ". For one env as it is, use stepwire.pettingzoo.BridgeParallelEnv"
        return advice + one * (self._given == 1)

    def launched(self) -> None:
        self._turning_away = False
