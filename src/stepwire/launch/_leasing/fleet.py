"""`Remote`'s fleet: which host has which client, and where a lost one starts again."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import count

from stepwire._errors import BridgeError
from stepwire._launcher import Fleet, LaunchSpec, Share
from stepwire._links.base import Link, LinkSettings
from stepwire._links.poller import TICK, Poller
from stepwire._processes.children import GRACE
from stepwire._progress import waiting_log
from stepwire._wire.hosts import LONGEST_PATIENCE, Offer
from stepwire._wording import name_slots, printable
from stepwire.launch._jobs import wait_for_closing
from stepwire.launch._leasing.division import divide
from stepwire.launch._leasing.hosted_client import HostedClient
from stepwire.launch._leasing.lease import Lease, Terms
from stepwire.launch._local_clients import last_words

log = logging.getLogger("stepwire")

# A script may start a host just before its trainer.
_WAIT_FOR_HOSTS = 10.0
_MOST_DIVISIONS = 10


class HostedFleet(Fleet):
    """It owns a lease on each host, and the latest client of each share."""

    def __init__(
        self, hosts: Sequence[str], terms: Terms, plan: LaunchSpec, clients: int | None
    ) -> None:
        self._plan, self._news, self._numbers = plan, threading.Event(), count()
        self._leases: list[Lease] = []
        self._clients: dict[int, HostedClient] = {}  # by first slot
        self._homeless: dict[int, Share] = {}  # likewise, for which no host has room yet
        self._warned: set[int] = set()  # of those
        self._model: Offer | None = None  # whose env every host must serve
        try:
            for host in hosts:
                self._leases.append(Lease(host, terms, plan, self._news))
            self._begin(clients)
        except BaseException:
            self.terminate()
            raise

    def _wait(self, done: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            self._news.clear()
            self._take_news()
            if done() or time.monotonic() > deadline:
                return bool(done())
            self._news.wait(TICK)

    def _begin(self, clients: int | None) -> None:
        leases, patience = self._leases, min(self._plan.reconnect_timeout, _WAIT_FOR_HOSTS)
        self._wait(lambda: all(each.offer or each.why_down for each in leases), _WAIT_FOR_HOSTS)
        self._wait(
            lambda: all(each.offer for each in leases) or any(each.refusal for each in leases),
            patience,
        )
        for lease in leases:
            if refusal := lease.refusal:
                raise refusal
        self._check_envs()
        for _ in range(_MOST_DIVISIONS):  # another trainer may take the room first
            if self._try_division(clients):
                break
        else:
            raise self._full()
        for lease in leases:
            if not lease.offer:
                log.warning("Going on without a host. %s", self._describe(lease))

    def _check_envs(self) -> None:
        if not (offers := self._offers()):
            raise BridgeError(f"No stepwire host answers. {self._describe_hosts()}")
        first, model = next(iter(offers.items()))
        self._model = model
        for lease, offer in offers.items():
            if not self._serves_our_env(offer):
                how = "with other --env-kwargs" if offer.env == model.env else printable(offer.env)
                raise BridgeError(
                    f"{first.address} serves {printable(model.env)}, but {lease.address} serves "
                    f"{'it ' * (offer.env == model.env)}{how}. All hosts of a run must serve the "
                    "same env."
                )

    def _serves_our_env(self, offer: Offer) -> bool:
        model = self._model or offer
        return (offer.env, offer.env_kwargs) == (model.env, model.env_kwargs)

    def _offers(self) -> dict[Lease, Offer]:
        """Of the hosts that can be used now."""
        offers = ((lease, lease.offer) for lease in self._leases)
        return {lease: offer for lease, offer in offers if offer and self._serves_our_env(offer)}

    def _try_division(self, clients: int | None) -> bool:
        """Order all the run's clients. Returns whether every host had the room that it offered."""
        plan = self._plan

        def is_decided() -> bool:
            offers = list(self._offers().values())
            is_near = sum(offer.room + offer.coming_free for offer in offers) >= plan.num_envs
            is_coming = is_near and any(offer.coming_free for offer in offers)
            return not is_coming or divide(plan, clients, offers) is not None

        if not self._wait(is_decided, GRACE):
            waiting_log.warning("Waiting for room. %s", self._describe_hosts())
            self._wait(is_decided, LONGEST_PATIENCE)
        offers = self._offers()
        plan.first_slots.clear()
        if (division := divide(plan, clients, list(offers.values()))) is None:
            raise self._full()
        homes = list(offers.items())
        for share, home in division:
            self._settle(share, homes[home][0], homes[home][1].run)
        self._tell_hosts()
        ordered = list(self._clients.values())
        self._wait(lambda: all(c.standing or not c.lease.offer for c in ordered), _WAIT_FOR_HOSTS)
        if not any(client.standing and client.standing.no_room for client in ordered):
            return True
        for first_slot in list(self._clients):
            self._drop(first_slot)
        self._tell_hosts()
        self._wait(lambda: not any(o.clients for o in self._offers().values()), _WAIT_FOR_HOSTS)
        return False

    def _full(self) -> BridgeError:
        return BridgeError(
            f"The hosts are too full for {self._plan.num_envs} envs. {self._describe_hosts()} Wait "
            "for another run to end, use fewer envs, or raise a host's --max-envs."
        )

    def _describe_hosts(self) -> str:
        return " ".join(map(self._describe, self._leases))

    def _describe(self, lease: Lease) -> str:
        if not (offer := lease.offer):
            return f"{lease.address} cannot be reached ({lease.why_down or 'it is silent'})."
        if not self._serves_our_env(offer):
            return f"{lease.address} serves another env."
        more = f", and for {offer.coming_free} more once a run that is ending or cut off has gone"
        return f"{lease.address} has room for {offer.room}{more * bool(offer.coming_free)}."

    def _settle(self, share: Share, lease: Lease, run: bytes) -> None:
        client = HostedClient(share, next(self._numbers), lease, run)
        self._clients[share.first_slot] = client
        self._plan.own_tokens[client.keys.token] = share

    def _drop(self, first_slot: int) -> HostedClient:
        client = self._clients.pop(first_slot)
        client.drop()
        del self._plan.own_tokens[client.keys.token]
        return client

    def _tell_hosts(self) -> None:
        """Also one that is cut off, which then ends the clients that have moved when it is back."""
        for lease in self._leases:
            if run := lease.run_id:
                own = [c.order for c in self._clients.values() if (c.lease, c.run) == (lease, run)]
                lease.want(run, own)

    def _take_news(self) -> None:
        for client in self._clients.values():
            if (offer := client.lease.offer) and offer.run == client.run:
                client.standing = offer.clients.get(client.order.number)

    def restart(self, first_slot: int) -> None:
        if first_slot in self._homeless:
            return
        if first_slot not in self._clients:
            raise BridgeError(
                f"The lost client from slot {first_slot} cannot be replaced: no host started it."
            )
        old = self._drop(first_slot)
        offer = self._offers().get(old.lease)
        if offer and offer.run == old.run:  # where its room is kept for it
            self._settle(old.share, old.lease, old.run)
        else:
            self._homeless[first_slot] = old.share
            self._find_homes()
        self._tell_hosts()

    def _find_homes(self) -> None:
        offers = self._offers()
        rooms = {lease: offer.room for lease, offer in offers.items()}
        for client in self._clients.values():
            if client.lease in rooms and client.order.number not in offers[client.lease].clients:
                rooms[client.lease] -= client.share.num_envs
        for first_slot, share in list(self._homeless.items()):
            lease, slots = max(rooms, key=rooms.__getitem__, default=None), name_slots(share.slots)
            if lease and rooms[lease] >= share.num_envs:
                rooms[lease] -= share.num_envs
                self._settle(self._homeless.pop(first_slot), lease, offers[lease].run)
                self._warned.discard(first_slot)
                log.warning("Moving %s to the host at %s.", slots, lease.address)
            elif first_slot not in self._warned:
                self._warned.add(first_slot)
                log.warning(
                    "Waiting for a host with room for %s. %s", slots, self._describe_hosts()
                )

    def exits(self) -> dict[int, str]:
        self._take_news()
        found = {}
        for first_slot, client in list(self._clients.items()):
            if client.is_reported:
                continue
            if self._must_move(client):
                self._homeless[first_slot] = self._drop(first_slot).share
            elif (fate := self._fate_of(client)) is not None:
                found[first_slot], client.is_reported = fate, True
        if self._homeless:
            self._find_homes()
            self._tell_hosts()
        return found

    def _must_move(self, client: HostedClient) -> bool:
        """One that has never been dialled is no loss to the run."""
        if client.dials or client.has_ended:
            return False
        lease, offer = client.lease, client.lease.offer
        if offer:
            return offer.run != client.run or bool(client.standing and client.standing.no_room)
        # A short cut is not worth a second slow start.
        return time.monotonic() > lease.down_since + min(self._plan.reconnect_timeout, GRACE)

    def _fate_of(self, client: HostedClient) -> str | None:
        lease, offer = client.lease, client.lease.offer
        if client.standing and (fate := client.standing.fate) is not None:
            return fate and f"on {lease.address}, {printable(fate, 20_000, lines=True)}"
        if client.is_linked:
            return None
        if offer:
            return None if offer.run == client.run else f"its host, {lease.address}, has lost it"
        if time.monotonic() > lease.down_since + self._plan.reconnect_timeout:
            return f"its host, {lease.address}, is lost ({lease.why_down})"
        return None

    def new_links(self, poller: Poller, settings: LinkSettings) -> Iterator[tuple[str, Link]]:
        for client in list(self._clients.values()):
            if link := client.new_link(poller, settings):
                yield client.lease.address.scheme, link

    def start_error(self, first_slot: int, message: str) -> BridgeError:
        client = self._clients[first_slot]
        words = client.standing.words if client.standing else b""
        return last_words.error_of(words, False, message, client.share.slots)

    def hindrance(self, first_slot: int) -> str:
        if not (client := self._clients.get(first_slot)):
            return f"No host has room for it. {self._describe_hosts()}"
        if not client.dials:
            return f"Its client on {client.lease.address} is still making its envs."
        why = client.why_unreached or "a proxy must pass its subprotocols on, and not renew TLS"
        return f"Its client on {client.lease.address} cannot be reached ({why})."

    def stop(self, closing: Collection[int] = ()) -> None:
        def have_ended(clients: list[HostedClient], seconds: float) -> bool:
            return self._wait(lambda: all(map(_is_past_waiting_for, clients)), seconds)

        idle = [client for slot, client in self._clients.items() if slot in closing]
        try:
            wait_for_closing(partial(have_ended, idle))
            for client in idle:
                if client.has_ended and (why := self._fate_of(client)):
                    log.warning(
                        "The client from slot %d did not close: %s", client.share.first_slot, why
                    )
            have_ended([each for each in self._clients.values() if each.dials], GRACE)
        finally:
            self.terminate()

    def terminate(self) -> None:
        for first_slot in list(self._clients):
            self._drop(first_slot)
        leases, self._leases, self._homeless = self._leases, [], {}
        connected = [lease for lease in leases if lease.offer]
        for lease in leases:
            lease.release(2 * GRACE)
        # The next run finds the room free. A host that is cut off frees it by itself.
        for lease in connected:
            if lease is not threading.current_thread():  # which may be collecting garbage
                lease.join(3 * GRACE)


def _is_past_waiting_for(client: HostedClient) -> bool:
    offer = client.lease.offer
    return client.has_ended or not offer or offer.run != client.run
