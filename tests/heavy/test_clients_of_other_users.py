"""The C library and the JavaScript example serve no trainer of another user, unless told to."""

import pytest

from tests.heavy.test_clients import JS
from tests.helpers.c_programs import CAMERA
from tests.helpers.users import ALICE, User, needs_root, train

pytestmark = needs_root


@pytest.mark.parametrize("listen", ["ws://127.0.0.1:0", "ws://[::1]:0"])
@pytest.mark.parametrize("command", [CAMERA, JS], ids=["c", "js"])
def test_it_serves_another_user_only_if_it_is_insecure(spawn, closing, command, listen):
    trainer = closing(User(ALICE, train, listen))
    url = trainer.hear()
    wary = spawn(*command, STEPWIRE_CONNECT=url)
    assert wary.wait(30) == 1
    said = wary.stdout.read()
    assert "another user" in said and "STEPWIRE_INSECURE=1" in said
    assert spawn(*command, STEPWIRE_CONNECT=url, STEPWIRE_INSECURE="1").wait(30) == 0
    assert trainer.hear()
