"""What a client can do. docs/protocol.md explains each feature."""

from enum import Enum


class Feature(str, Enum):
    """Each equals its name on the wire, so a set of a client's own strings can be asked for it."""

    SAME_STEP = "same_step"
    NEXT_STEP = "next_step"
    DISABLED = "disabled"
    NO_AUTORESET = "no_autoreset"
    SEED = "seed"
    KEYWORDS = "keywords"
    MASK = "mask"
    RESET_MASK = "reset_mask"
    CHUNK = "chunk"
    SUB_STEPS = "sub_steps"
    CALL = "call"
    LAYERS = "layers"
    ANY_DTYPE = "any_dtype"
    COLUMNS = "columns"
    TABLE = "table"
    LZ4 = "lz4"
    RESUME = "resume"
    DIGEST = "digest"
    REPLAY = "replay"
    FINGERPRINT = "fingerprint"
    REBUILD = "rebuild"
    CONTAIN_ERRORS = "contain_errors"
    AGENTS = "agents"
    # Not on the wire: the client runs a chunk until its episode ends, and sums the rewards.
    SUMMED_CHUNK = "summed_chunk"

    def __str__(self) -> str:
        return self.value


MODES = Feature.SAME_STEP, Feature.DISABLED, Feature.NEXT_STEP
