"""How time and memory grow with clients and envs, and what one client costs to start."""

import subprocess
import sys
import time
from functools import partial
from statistics import median

import psutil

from benchmarks import contenders as c
from benchmarks.envs import NearFree, NewKeys
from benchmarks.timing import MB, memory, print_table, race
from stepwire import BridgeServer


def growth() -> None:
    rows = []
    for pair in (((26, 26), (256, 256)), ((2, 410), (2, 4096))):
        made, sizes = {}, []
        for clients, count in pair:
            before = memory()
            made[str(count)] = c.bridge(partial(NearFree, "17 floats"), "shm", clients, count)
            sizes.append(memory() - before)
        for (clients, count), size, each in zip(
            pair, sizes, race(made, 25, 0.1).values(), strict=True
        ):
            step = median(each) * 1e6
            rows.append(
                [
                    clients,
                    count,
                    f"{step:,.0f}",
                    f"{step / count:.2f}",
                    f"{size / MB:,.0f}",
                    f"{size / count / MB:.3f}",
                ]
            )
    print_table(["Clients", "Envs", "µs a step", "µs an env", "MB", "MB an env"], rows)


def changing_keys() -> None:
    """An env whose info keys never repeat fills the table of schemas, and must then stay flat."""
    contender, rows = c.bridge(partial(NewKeys, "17 floats"), "shm", 2), []
    for turn in range(1, 5):
        started = time.perf_counter()
        for _ in range(5000):
            contender.step()
        step = (time.perf_counter() - started) / 5000 * 1e6
        rows.append([f"{turn * 5000:,}", f"{step:,.0f}", f"{memory() / MB:.1f}"])
    contender.close()
    print_table(["Steps with new keys", "µs a step", "MB"], rows)


def start_up() -> None:
    rows = []
    for listen in ("shm://stepwire-bench", "tcp://127.0.0.1:0", "ws://127.0.0.1:0"):
        seconds = []
        for _ in range(5):
            with BridgeServer(1, listen=listen) as server:
                command = ["client", "benchmarks.envs:NearFree", "--connect", server.addresses[0]]
                command += ["--env-kwargs", '{"size": "17 floats"}']
                started = time.perf_counter()
                client = psutil.Popen(
                    [sys.executable, "-m", "stepwire", *command], stderr=subprocess.DEVNULL
                )
                server.reset()
                seconds.append(time.perf_counter() - started)
                resident = client.memory_info().rss
                busy = sum(client.cpu_times()[:2])
                time.sleep(1)
                idle = sum(client.cpu_times()[:2]) - busy
            client.wait()
        rows.append(
            [
                listen[: listen.index(":")],
                f"{median(seconds):.2f}",
                f"{resident / MB:.0f}",
                f"{idle:.0%}",
            ]
        )
    print_table(["Link", "Seconds to the first reset", "Resident MB", "CPU when idle"], rows)


if __name__ == "__main__":
    start_up()
    growth()
    changing_keys()
