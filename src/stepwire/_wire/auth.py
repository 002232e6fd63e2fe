"""Proof that a peer holds the token, without the token crossing the link."""

import hmac
import os
import secrets
from typing import Literal


def find_token(given: str | None) -> str | None:
    return given or os.environ.get("STEPWIRE_TOKEN") or None


def nonce() -> bytes:
    return secrets.token_bytes(16)


def prove(token: str | None, role: Literal[b"client", b"server"], nonces: bytes) -> bytes:
    """`nonces` is the client's nonce followed by the server's."""
    return hmac.digest(_raw(token), role + nonces, "sha256") if token else b""


def accepts(
    token: str | None, role: Literal[b"client", b"server"], nonces: bytes, proof: bytes
) -> bool:
    return not token or hmac.compare_digest(prove(token, role, nonces), proof)


def accepts_api_key(token: str | None, authorization: str) -> bool:
    """PlugRL clients send the token itself, in a header."""
    return not token or hmac.compare_digest(_raw(f"Api-Key {token}"), _raw(authorization))


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
