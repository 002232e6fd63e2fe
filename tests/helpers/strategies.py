"""Hypothesis strategies for spaces."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

_shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
_keys = st.text("abz_$é", min_size=1, max_size=2)
_DTYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]


@st.composite
def boxes(draw, shapes=_shapes):
    dtype, shape = np.dtype(draw(st.sampled_from(_DTYPES))), draw(shapes)
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype)
    high = np.arange(1, 1 + np.prod(shape)).reshape(shape) if draw(st.booleans()) else 100
    return spaces.Box(
        0 if dtype.kind == "u" else -5,
        np.asarray(high).astype(dtype) + np.zeros(shape, dtype),
        shape,
        dtype,
    )


discretes = st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-3, 3))
fixed = st.one_of(
    boxes(),
    discretes,
    st.sampled_from([[2, 3], [[2, 3], [4, 5]]]).map(
        lambda n: spaces.MultiDiscrete(n, start=np.ones_like(n))
    ),
    st.sampled_from([3, [2, 2]]).map(spaces.MultiBinary),
    # Large enough for a buffer of its own, and for shared memory.
    st.just(spaces.Box(0, 255, (96, 64, 3), np.uint8)),
)
_vectors = boxes(st.just((2,)))
_ragged = st.one_of(
    st.just(spaces.Text(5, min_length=0, charset="a\0é😀")),
    st.builds(spaces.Sequence, _vectors | discretes, stack=st.booleans()),
    st.builds(spaces.Graph, _vectors, st.none() | discretes),
    st.lists(_vectors | discretes, min_size=1, max_size=3).map(spaces.OneOf),
)


def _containers(parts):
    pairs = st.lists(st.tuples(_keys, parts), min_size=1, max_size=3, unique_by=lambda p: p[0])
    return st.builds(spaces.Dict, pairs, sort_keys=st.booleans()) | st.lists(
        parts, min_size=1, max_size=3
    ).map(spaces.Tuple)


any_space = st.recursive(fixed | _ragged, _containers, max_leaves=5)
# SB3 takes one level of nesting at most.
sb3_space = fixed | _containers(fixed)
