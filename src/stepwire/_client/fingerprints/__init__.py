"""Digests of all that an env holds, by which a server checks that it has restored the env."""
