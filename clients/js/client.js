// A stepwire client that serves CartPoles. The protocol is in docs/protocol.md.
//
//     STEPWIRE_CONNECT=ws://127.0.0.1:8800 node client.js [NUM_ENVS [FIRST_SLOT]]
//
// It reads its token from STEPWIRE_TOKEN, and assumes a little-endian machine.
import { createHmac, randomBytes, timingSafeEqual } from "node:crypto";
import { readFileSync, readlinkSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { CartPole } from "./cartpole.js";
import { Link, LinkLost } from "./link.js";
import { isStranger } from "./owner.js";

const FEATURES = ["same_step", "seed", "disabled", "next_step", "reset_mask", "mask", "resume"];
const STEP = 1, RESET = 2;
const RESUME_MS = 120_000;
const address = process.env.STEPWIRE_CONNECT || "ws://127.0.0.1:8800";
const token = process.env.STEPWIRE_TOKEN;
const insecure = process.env.STEPWIRE_INSECURE === "1";

// Thrown, since the server may say `stop` in place of any message.
class Stop extends Error {
  constructor({ code, reason = "" }) {
    super(`${code}: ${reason}`);
    this.code = code;
  }
}

async function receive(link) {
  const message = await link.receive();
  if (message.type === "stop") throw new Stop(message);
  return message;
}

// The handshake

// With this and our pid, a server on the same Linux machine sees at once if we are killed.
function machine() {
  try {
    if (readlinkSync("/proc/self") !== String(process.pid)) return "";
    const boot = readFileSync("/proc/sys/kernel/random/boot_id", "utf8").trim();
    return `${boot} ${readlinkSync("/proc/self/ns/pid")} ${process.geteuid()}`;
  } catch {
    return "";
  }
}

async function join(link, { id, run, envs, firstSlot }) {
  const ours = randomBytes(16);
  link.send({ type: "hello", versions: [1], nonce: ours });
  const theirs = (await receive(link)).nonce;
  if (!token && !insecure && isStranger(link.ends)) {
    throw new Error(
      `the server at ${address} may belong to another user. Give both the same STEPWIRE_TOKEN, ` +
        "or set STEPWIRE_INSECURE=1 if you trust every user of this machine",
    );
  }
  const proof = (side) =>
    createHmac("sha256", token).update(side).update(ours).update(theirs).digest();
  const { high } = CartPole;
  link.send({
    type: "join",
    id,
    run,
    name: "cartpole.js",
    pid: process.pid,
    machine: machine(),
    num_envs: envs.length,
    first_slot: firstSlot,
    observation_space: { type: "box", dtype: "<f4", shape: [4], low: high.map((x) => -x), high },
    action_space: { type: "discrete", n: 2 },
    features: FEATURES,
    proof: token ? proof("client") : Buffer.alloc(0),
  });
  const welcome = await receive(link);
  if (token && !(welcome.proof?.length === 32 && timingSafeEqual(welcome.proof, proof("server")))) {
    throw new Error("the server does not have the token in STEPWIRE_TOKEN");
  }
  return welcome;
}

// The requests. A typed array is sent as a bin, in the machine's byte order.

function advance(envs, { type, ops, seeds, actions, autoreset }) {
  const rewards = new Float64Array(envs.length);
  const terminated = new Uint8Array(envs.length), truncated = new Uint8Array(envs.length);
  const finals = [];
  envs.forEach((env, i) => {
    const op = ops?.[i] ?? (type === "reset" ? RESET : STEP);
    // A seed past 64 bits comes as a map with its digits in `data`.
    if (op === RESET) env.reset(seeds?.[i]?.data ?? seeds?.[i]);
    if (op !== STEP) return;
    const action = Number(actions[0].data.readBigInt64LE(8 * i));
    ({ reward: rewards[i], terminated: terminated[i], truncated: truncated[i] } = env.step(action));
    if (autoreset && (terminated[i] || truncated[i])) {
      const data = Float32Array.from(env.observe());
      finals.push({ env: i, observation: { $: "array", dtype: "<f4", shape: [4], data } });
      env.reset();
    }
  });
  // A box is one leaf, so there is one column.
  const observations = [Float32Array.from(envs.flatMap((env) => env.observe()))];
  return { type: "result", observations, rewards, terminated, truncated, finals };
}

function answer(envs, request) {
  try {
    if (request.type === "reset" || request.type === "step") return advance(envs, request);
    throw new Error(`unknown request ${request.type}`);
  } catch (error) {
    return { type: "failure", message: error.message, traceback: error.stack };
  }
}

// The connection

// Serves under one id, through any number of dropped links, and returns the server's stop.
async function serve(envs, firstSlot) {
  const self = { id: randomBytes(16), run: null, envs, firstSlot };
  let reply = { seq: 0 }, deadline = Infinity, resumes = false;
  for (;;) {
    const link = await Link.dial(address, deadline);
    try {
      const welcome = await join(link, self);
      resumes = welcome.features?.includes("resume");
      deadline = Infinity;
      for (;;) {
        const request = await receive(link);
        // After a drop the server repeats its request, which must not run twice.
        if (request.seq !== reply.seq) reply = { ...answer(envs, request), seq: request.seq };
        self.run = welcome.run;
        link.send(reply);
      }
    } catch (error) {
      const wait = error instanceof Stop && error.code === "wait";
      if (error instanceof Stop && !wait) return { stop: error, served: reply.seq };
      if (!wait && !(error instanceof LinkLost && resumes)) throw error;
      if (resumes) deadline = Math.min(deadline, Date.now() + RESUME_MS);
      await sleep(250);
    } finally {
      link.close();
    }
  }
}

async function main(args) {
  // A launcher gives both numbers in the environment.
  const { STEPWIRE_NUM_ENVS, STEPWIRE_FIRST_SLOT } = process.env;
  const given = [args[0] ?? (STEPWIRE_NUM_ENVS || "1"), args[1] ?? (STEPWIRE_FIRST_SLOT || null)];
  const [numEnvs, firstSlot] = given.map((text) => (text === null ? null : Number(text)));
  const isCount = (text) => text === null || /^\d{1,5}$/.test(text);
  if (args.length > 2 || !given.every(isCount) || numEnvs === 0) {
    throw new Error("usage: node client.js [NUM_ENVS [FIRST_SLOT]]");
  }
  const envs = Array.from({ length: numEnvs }, () => new CartPole());
  for (let resyncs = 0; resyncs < 5; ) {
    const { stop, served } = await serve(envs, firstSlot);
    console.error(stop.message);
    if (stop.code === "done" || stop.code === "full") return 0;
    if (stop.code !== "resync") return 1;
    // A third request shows that the server accepted both a reset and a step.
    resyncs = served > 2 ? 1 : resyncs + 1;
  }
  throw new Error("giving up after five resyncs in a row");
}

process.exitCode = await main(process.argv.slice(2)).catch((error) => {
  console.error(`cartpole: ${error.message}`);
  return 1;
});
