"""Just enough WebSocket for the faulty clients.

The tests start them hundreds of times, and importing a library would take most of that time.
"""

import _socket
import os
import struct


class Closed(OSError):
    """Its argument is the reason in the server's close frame."""


class Link:
    def __init__(self, header):
        host, port = os.environ["STEPWIRE_CONNECT"].removeprefix("ws://").split(":")
        self.socket = _socket.socket()
        self.socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self.socket.connect((host.encode(), int(port)))
        self.socket.sendall(
            f"GET / HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            f"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {'A' * 22}==\r\n"
            f"{header}\r\n\r\n".encode()
        )
        response = b""
        while not response.endswith(b"\r\n\r\n"):
            response += self.read(1)

    def read(self, size):
        data = self.socket.recv(size, _socket.MSG_WAITALL)
        if len(data) < size:
            raise Closed("")
        return data

    def send(self, message):
        size = len(message)
        length = bytes([0x80 | size]) if size < 126 else struct.pack("!BH", 0xFE, size)
        self.socket.sendall(b"\x82" + length + bytes(4) + message)

    def receive(self):
        kind, size = self.read(2)
        message = self.read(size if size < 126 else int.from_bytes(self.read(2), "big"))
        if kind == 0x88:
            raise Closed(message[2:].decode())
        return message
