"""A client that does not trust its trainer refuses private names, however they are reached."""

from functools import partial

import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from stepwire import BridgeError, BridgeServer, RemoteError
from stepwire.server._stepping import requests
from tests.helpers.callers import ONE_FILE, launcher, wrapped_witness
from tests.helpers.threads import Threads

ROUTES = [
    ("_key", [], {}),
    ("unwrapped._key", [], {}),
    ("get_wrapper_attr", ["_key"], {}),
    ("get_wrapper_attr", [], {"name": "_key"}),
    ("get_wrapper_attr", ["unwrapped._key"], {}),
    ("has_wrapper_attr", ["__dict__"], {}),
    ("set_wrapper_attr", ["_key", "changed"], {}),
    ("set_wrapper_attr", [], {"value": "changed", "name": "_key"}),
    ("get_attr", [], {"attr_name": "_key"}),
    ("call", ["get_wrapper_attr", "_key"], {}),
    ("call", ["call", "get_attr"], {"attr_name": "_key"}),
]


def serve(closing, client):
    if isinstance(client, str):
        return closing(BridgeServer(1, launcher=launcher(client, "wrapped_witness")))
    return closing(BridgeServer(1, launcher=Threads(partial(client, [wrapped_witness]))))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("client", ["stranger", ONE_FILE, SyncVectorEnv, AsyncVectorEnv])
def test_the_client_refuses_them_even_if_the_trainer_asks(closing, monkeypatch, client):
    monkeypatch.setattr(requests, "check_reachable", lambda *_: None)
    server = serve(closing, client)
    for op in ("call", "get_or_call"):
        for route in ROUTES:
            with pytest.raises(RemoteError, match="underscore"):
                server.call(op, *route)
    server.call("call", "set_wrapper_attr", ["label", "_a value"])
    server.call("call", "set_wrapper_attr", ["label"], {"value": "_another"})
    assert server.call("call", "get_wrapper_attr", ["label"]) == ["_another"]
    assert server.call("call", "echo", ["_text"]) == ["_text"]


def test_an_accessor_that_is_fetched_first_gives_no_way_in(closing):
    server = serve(closing, "stranger")
    with pytest.raises(BridgeError, match="'_key' begins with an underscore"):
        server.call("get", "get_wrapper_attr")[0]("_key")
    with pytest.raises(RemoteError, match="cannot travel"):
        server.call("call", "get_wrapper_attr", ["get_wrapper_attr"])


def test_local_s_own_clients_keep_their_access(closing):
    server = serve(closing, "local")
    server.call("call", "set_wrapper_attr", ["_key", "changed"])
    assert server.call("call", "get_wrapper_attr", ["_key"]) == ["changed"]
