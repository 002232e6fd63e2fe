// Which user has the other end of a TCP connection within this machine. Only Linux can tell.
import { readFileSync } from "node:fs";

function table(path) {
  try {
    return readFileSync(path, "utf8").trim().split("\n").map((line) => line.trim().split(/\s+/));
  } catch {
    return [];
  }
}

// A user namespace shows all users for whom it has no id as one, which may also be ours.
function standsForMany(uid) {
  const map = table("/proc/self/uid_map");
  const mapped = map.reduce((sum, row) => sum + Number(row[2] ?? 0), 0);
  const overflow = Number(table("/proc/sys/kernel/overflowuid")[0]);
  return uid === overflow && map.length > 0 && mapped < 2 ** 32 - 1;
}

// Whether the peer is on this machine, and not known to be this user or root. It must have spoken,
// since a connection has no owner until it has been accepted.
export function isStranger({ localAddress, localPort, remoteAddress, remotePort }) {
  if (process.platform !== "linux") return false;
  const port = (end) => parseInt(end?.split(":")[1], 16);
  // Every socket with these two ports must pass, so its addresses need not be compared.
  const rows = [...table("/proc/net/tcp"), ...table("/proc/net/tcp6")].filter(
    (row) => port(row[1]) === remotePort && port(row[2]) === localPort,
  );
  if (!rows.length) return remoteAddress === localAddress || /^(::ffff:)?127\./.test(remoteAddress);
  return rows.some((row) => {
    const uid = Number(row[7]), isHeld = row[9] !== "0"; // Otherwise it may show as root's.
    return !isHeld || standsForMany(uid) || (uid !== 0 && uid !== process.geteuid());
  });
}
