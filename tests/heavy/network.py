"""Network namespaces, joined by a cable that delays, loses and can be unplugged.

The cable is a thread that copies packets between TUN devices, so it needs no netem.
"""

import contextlib
import fcntl
import os
import random
import secrets
import select
import shutil
import socket
import struct
import subprocess
import threading
import time
from collections import deque

IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or "ip"
# From the range that is set aside for documentation. The namespaces have no other route.
HOSTS = "192.0.2.1", "192.0.2.2", "192.0.2.3"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def ip(*words):
    subprocess.run([IP, *words], check=True)


def _destination(packet, machines):
    known = HOSTS[:machines]
    address = packet[0] >> 4 == 4 and socket.inet_ntoa(packet[16:20])
    return known.index(address) if address in known else None


def _tcp_segment(packet):
    """Empty for a packet of another protocol."""
    return packet[(packet[0] & 15) * 4 :] if packet[9] == socket.IPPROTO_TCP else b""


def _opens_a_connection(segment):
    """Whether it has SYN without ACK."""
    return bool(segment) and segment[13] & 0x12 == 0x02


def _has_data(segment):
    return bool(segment) and len(segment) > (segment[12] >> 4) * 4


class Network:
    def __init__(self, delay, loss, machines=2, firewall=False):
        """`delay` is in seconds, each way. With `firewall`, nobody can dial the first machine."""
        self.delay, self.loss, self.unplugged = delay, loss, False
        self.carried = self.lost = self.refused = 0
        self.said = [set() for _ in range(machines)]  # each one's segments that were carried
        self.muted = set()  # the machines that lose all that they send
        self.cut_off, self._firewall = set(), firewall  # the machines that are unplugged alone
        self._names, self._ends, self._open = [], [], True
        with contextlib.ExitStack() as stack:
            for host in HOSTS[:machines]:
                self._add(host, stack)
            thread = threading.Thread(target=self._carry, daemon=True)
            thread.start()
            stack.callback(thread.join)
            self._undo = stack.pop_all()

    def _add(self, host, stack):
        name = f"sw{secrets.token_hex(5)}"
        ip("netns", "add", name)
        stack.callback(ip, "netns", "delete", name)
        end = os.open("/dev/net/tun", os.O_RDWR)
        stack.callback(os.close, end)
        fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
        ip("link", "set", name, "netns", name)
        ip("-n", name, "address", "add", f"{host}/29", "dev", name)
        ip("-n", name, "link", "set", name, "up")
        ip("-n", name, "link", "set", "lo", "up")
        self._names.append(name)
        self._ends.append(end)

    def inside(self, side):
        """What to put before a command."""
        return [IP, "netns", "exec", self._names[side]]

    def _carry(self):
        chance, flying = random.Random(0), deque()
        while self._open:
            wait = max(0, flying[0][0] - time.monotonic()) if flying else 0.1
            for end in select.select(self._ends, [], [], wait)[0]:
                packet = os.read(end, 1 << 16)
                sender, to = self._ends.index(end), _destination(packet, len(self._ends))
                if self.unplugged or to is None or self.cut_off & {to, sender}:
                    continue
                segment = _tcp_segment(packet)
                if self._firewall and to == 0 and _opens_a_connection(segment):
                    self.refused += 1
                elif sender in self.muted or chance.random() < self.loss:
                    self.lost += 1
                else:
                    if _has_data(segment):
                        self.said[sender].add(segment[:8])  # its ports and its sequence number
                    flying.append((time.monotonic() + self.delay, self._ends[to], packet))
            while flying and flying[0][0] <= time.monotonic():
                os.write(*flying.popleft()[1:])
                self.carried += 1

    def close(self):
        self._open = False
        self._undo.close()
