"""A launcher whose clients are threads."""

import threading

from stepwire.launch import Fleet
from stepwire.launch._env_launcher import EnvLauncher
from tests.helpers.support import LINKS, address


class Threads(EnvLauncher):
    """The real client on real sockets, but in threads, for tests that need no process to kill."""

    def __init__(self, env, clients=1, env_kwargs=None):
        super().__init__(env, clients, env_kwargs)

    def default_listen(self):
        return address(LINKS[0])

    def start(self, plan):
        return _ThreadFleet(self._jobs(plan, plan.addresses[0].reachable(), 1))


class _ThreadFleet(Fleet):
    def __init__(self, jobs):
        self._jobs = {job.slots.start: job for job in jobs}
        self._errors, self._threads = {}, []
        for first_slot in self._jobs:
            self.restart(first_slot)

    def _run(self, job):
        try:
            job.run()
        except Exception as error:
            self._errors[job.slots.start] = f"{type(error).__name__}: {error}"

    def restart(self, first_slot):
        job = self._jobs[first_slot]
        self._threads.append(threading.Thread(target=self._run, args=(job,), daemon=True))
        self._threads[-1].start()

    def exits(self):
        return {slot: self._errors.pop(slot) for slot in list(self._errors)}

    def stop(self, closing=()):
        for thread in self._threads:
            thread.join(5)
