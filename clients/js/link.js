// Messages over a WebSocket: a length, then a msgpack map.
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { decode, encode } from "@msgpack/msgpack";
import WebSocket, { createWebSocketStream } from "ws";

export class LinkLost extends Error {}

export class Link {
  #socket;
  #messages;
  ends; // The addresses and ports of its TCP connection.

  constructor(socket) {
    this.#socket = socket;
    socket.once("upgrade", ({ socket: { localAddress, localPort, remoteAddress, remotePort } }) => {
      this.ends = { localAddress, localPort, remoteAddress, remotePort };
    });
    const stream = createWebSocketStream(socket, { readableObjectMode: true });
    this.#messages = stream.on("error", () => {})[Symbol.asyncIterator](); // receive() reports it.
  }

  // Retries until the time `deadline`, since the client may start before the server.
  static async dial(address, deadline) {
    for (let first = true; Date.now() < deadline; first = false) {
      const socket = new WebSocket(address, "stepwire.v1", { handshakeTimeout: 30_000 });
      const link = new Link(socket);
      try {
        await once(socket, "open");
        return link;
      } catch (error) {
        if (first) console.error(`waiting for ${address}: ${error.message}`);
        await sleep(250);
      }
    }
    throw new Error(`${address} did not come back`);
  }

  send(header) {
    const packed = encode(header);
    const length = Buffer.alloc(4);
    length.writeUInt32LE(packed.length);
    this.#socket.send(Buffer.concat([length, packed]));
  }

  async receive() {
    const { value } = await this.#messages.next().catch(() => ({}));
    if (!value) throw new LinkLost("the link closed without a stop");
    // A seed can need 64 bits, which a Number would round.
    return decode(value.subarray(4, 4 + value.readUInt32LE()), { useBigInt64: true });
  }

  close() {
    this.#socket.terminate();
  }
}
