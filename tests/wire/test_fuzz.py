"""A moment of what `make soak-fuzz` does for minutes, and what it has found."""

import random

import pytest

from stepwire._errors import ProtocolError
from stepwire._wire import values
from tests.helpers import fuzzing


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dialect", fuzzing.CASES)
def test_mutated_messages_are_served_or_refused(dialect, caplog):
    """Anything else raises."""
    cases, chance = fuzzing.CASES[dialect](), random.Random(0)
    corpus = fuzzing.corpus(cases)
    for data in corpus:
        fuzzing.run(cases, data)
    assert len(caplog.records) <= 1  # the seeds are good, but for one text frame
    for data in corpus * 60:
        fuzzing.run(cases, fuzzing.mutate(data, chance) or data[: chance.randrange(len(data))])
    assert "Turned away" in caplog.text


def test_a_spec_whose_id_gymnasium_rejects():
    spec = values.Codec().pack(fuzzing.VALUES["spec"])
    spec["fields"]["id"] = "|S1"
    with pytest.raises(ProtocolError, match="malformed 'spec'"):
        values.Codec().unpack(spec)
