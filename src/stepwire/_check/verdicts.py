"""What the check can say about a rule, and what to fix when one fails."""

from typing import Literal, NamedTuple, TypeAlias

from stepwire._errors import IncompatibleClient, ProtocolError

Status: TypeAlias = Literal["passed", "failed", "not supported", "not checked"]


class Verdict(NamedTuple):
    rule: str
    status: Status
    detail: str = ""
    fix: str = ""
    output: str = ""  # the end of the client's own, if the rule failed


class Fault(Exception):
    """The client broke a rule: `rule`, if the fault itself tells which."""

    def __init__(self, detail: str, rule: str = "messages") -> None:
        super().__init__(detail)
        self.rule = rule


# The check's own, and those of the server's code that it runs.
FAULTS = Fault, ProtocolError, IncompatibleClient


def rule_of(fault: Exception) -> str:
    if isinstance(fault, ProtocolError):
        return fault.topic.value
    return fault.rule if isinstance(fault, Fault) else "messages"


class NotSupported(Exception):
    """The client does not claim what the rule is about."""


class NotChecked(Exception):
    """The rule applies, but could not be tried."""


NATIVE_FIXES = {
    "join": "Connect to the address in STEPWIRE_CONNECT. Offer the WebSocket subprotocol "
    "stepwire.v1 and send `hello`, then `join`; or, in PlugRL, wait for `metadata` and send an "
    "`infer`.",
    "messages": "Answer each request once, with its `seq`. Send bytes as msgpack bin, and ignore "
    "keys that you do not know.",
    "shapes": "Send one column for each leaf, holding [n, *shape], and one reward, flag and info "
    "for each env.",
    "dtypes": "Send observations in exactly the space's dtype, rewards as float64, and flags as "
    "one byte of 0 or 1, all little-endian.",
    "bounds": "Declare a space that holds every observation. If the numbers look wild, the bytes "
    "are not in the declared dtype or are not little-endian.",
    "terminal observations": "When an episode ends, copy its last observation into `finals`, "
    "then reset the env, and put the reset's observation in `observations`.",
    "resync": "After a `stop` with the code resync, connect again, and join with a new `id` and "
    "no `run`.",
    "stop": "After a `stop` with the code done, exit with status 0.",
    "retry": "Try again when a connection fails or closes before the `challenge`, and after a "
    "`stop` with the code wait.",
    "seeding": "Give each env a generator of its own, and draw on nothing else. Seed it from its "
    "entry of `seeds`, and let it go on when there is none.",
    "columns": "Read a request that begins with four zero bytes as a frame. Answer with the fixed "
    "part, then the extras, the rows and the observations, and announce each shape before or with "
    "its first row.",
    "agents": "Seed an env from its first slot. Give every slot's info `alive`, show zeros and no "
    "reward for an absent agent, and list an agent that misses any of its env's steps in "
    "`agent_ends` when it ends.",
    "reset_mask": "In a `reset`, leave an env whose byte of `ops` is 0 as it is, and send its "
    "last observation again.",
    "disabled": "When `autoreset` is false, reset nothing and send no `finals`.",
    "next_step": "In a `step`, reset an env whose byte of `ops` is 2, with no seed, and report "
    "reward 0 and no flags for it.",
    "no_autoreset": "Step an env whose episode has ended like any other, or do not list this.",
    "mask": "Leave an env whose byte of `ops` is 0 as it is. Send its last observation again, "
    "with reward 0, no flags and no info.",
    "chunk": "Read actions as [n, length, *shape], run every sub-step, send rewards and flags as "
    "[n, length], and only then reset by `reset_if` and `seeds`.",
    "sub_steps": "Send `earlier` with a row for each sub-step but the last, the first env's first. "
    "Copy each observation before the env steps again.",
    "call": "Return a value for each entry of `envs`. Answer with a `failure` for a name that "
    "begins with _, and add `missing_attribute` for one that does not exist.",
    "any_dtype": "Read each action column in the `dtype` that comes with it, or do not list this.",
    "lz4": "Send one LZ4 block, with no size prefix and no frame around it.",
    "digest": "Send a record for each env: XXH3-64 of its action, observation and final "
    "observation, then each sub-step's reward and flags.",
    "replay": "Report each env's generator from just before its reset, and restore those that a "
    "`reset` brings. Replay also needs digest, mask and reset_mask.",
    "fingerprint": "Send a fingerprint for each env that you reset, from all that the env holds "
    "just afterwards.",
    "rebuild": "Close just the envs that a `rebuild` names, and make them as they were first made. "
    "Say in the `join` whether yours are `used`.",
    "resume": "When the link drops, join again with the same `id` and the `run`, even after a "
    "wait. If the last request is repeated, send the same reply, and do not run it again.",
    "table": "When your turn is 1, take the request from your rows. Write every row of the answer, "
    "then 2 as your turn, and ring the server's bell if it sleeps. Or write 3, and answer on the "
    "link. Before you sleep, set your flag and look once more.",
    "lost link": "When the link closes without a `stop`, exit with a status other than 0.",
    "refusal": "A `stop` can come in place of `welcome`. Exit with status 0 if its code is full, "
    "and with another if it is refused.",
    "token": "Send the client's proof, made from STEPWIRE_TOKEN, and check the server's before "
    "serving any request.",
}

PLUGRL_FIXES = {
    "join": NATIVE_FIXES["join"],
    "messages": "Answer each `action` with one `feedback` and then one `infer`, each naming all "
    "of the connection's envs.",
    "shapes": "Send states as [n, d], images as [n, h, w, c] or [n, h, w], and rewards, flags and "
    "ids as [n], with the same shapes in every message.",
    "dtypes": "Send images as numbers of one dtype, states and rewards as floats, flags as bool, "
    "and ids as integers.",
    "terminal observations": "When an episode ends, put its last observation in the `feedback`, "
    "then reset the env, and put the reset's observation in the next `infer`.",
    "reuse-feedback-obs": "Reuse a row only after a feedback on this connection that did not end "
    "its episode, and send all the other rows.",
    "resync": "On the close reason plugrl-server-resync, drop any held feedback, connect again, "
    "and begin with a whole `infer`.",
    "stop": "On the close reason plugrl-server-stop, exit with status 0.",
    "retry": "Try again when a connection fails or closes before the `metadata`.",
    "chunk": "Apply the actions [H, n, ...] in turn until the episode ends, then send one "
    "`feedback` with the sum of the rewards.",
    "token": "Send the header 'Authorization: Api-Key TOKEN', with the token in STEPWIRE_TOKEN.",
}
