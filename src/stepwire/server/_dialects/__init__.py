"""Translates requests into a client's messages, and checks and translates its replies. No I/O."""
