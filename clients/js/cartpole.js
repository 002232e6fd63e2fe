// The env: balance a pole on a cart, with the physics of Gymnasium's CartPole-v1.
import { createHash, randomBytes } from "node:crypto";

const GRAVITY = 9.8, MASS = 1.1, POLE_MASS = 0.1, HALF_POLE = 0.5, FORCE = 10, DT = 0.02;
const MAX_X = 2.4, MAX_ANGLE = (12 * Math.PI) / 180, MAX_STEPS = 500;

export class CartPole {
  static high = [2 * MAX_X, Infinity, 2 * MAX_ANGLE, Infinity];

  // Math.random takes no seed, so each episode starts from the next hash of a chain.
  #entropy = randomBytes(32);
  #state = [0, 0, 0, 0];
  #steps = 0;

  reset(seed = null) {
    const source = seed === null ? this.#entropy : `${seed}`;
    this.#entropy = createHash("sha256").update(source).digest();
    this.#state = [0, 4, 8, 12].map((at) => (this.#entropy.readUInt32LE(at) / 2 ** 32 - 0.5) / 10);
    this.#steps = 0;
  }

  step(action) {
    const [x, speed, angle, spin] = this.#state;
    const sin = Math.sin(angle), cos = Math.cos(angle);
    const force = action === 1 ? FORCE : -FORCE;
    const push = (force + POLE_MASS * HALF_POLE * spin ** 2 * sin) / MASS;
    const inertia = HALF_POLE * (4 / 3 - (POLE_MASS * cos ** 2) / MASS);
    const turn = (GRAVITY * sin - cos * push) / inertia;
    const pull = push - (POLE_MASS * HALF_POLE * turn * cos) / MASS;
    this.#state = [x + DT * speed, speed + DT * pull, angle + DT * spin, spin + DT * turn];
    return {
      reward: 1,
      terminated: Math.abs(this.#state[0]) > MAX_X || Math.abs(this.#state[2]) > MAX_ANGLE,
      truncated: ++this.#steps >= MAX_STEPS,
    };
  }

  observe() {
    return this.#state;
  }
}
