"""Arguments that several commands take."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from stepwire._links.address import DEFAULT, Address
from stepwire._numbers import check_number


def number(least: float, most: float = math.inf, *, whole: bool = False) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value: Any
        try:
            value = int(text) if whole else float(text)
        except ValueError:
            value = text
        return _checked(lambda: check_number("it", value, least, most, whole=whole), value)

    return parse


def address(text: str) -> Any:
    return _checked(lambda: Address.parse(text), text)


def json_object(text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"""not JSON ({error}); write '{{"g": 9.8}}'""") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"g": 9.8}'""")
    return value


def find_modules_here() -> None:
    """So that an argument such as module:factory finds a file here, as under `python -m`."""
    sys.path.append(os.getcwd())


def default_address() -> str:
    return os.environ.get("STEPWIRE_CONNECT") or DEFAULT


def _checked(check: Callable[[], object], value: Any) -> Any:
    try:
        check()
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return value


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tls-ca", metavar="FILE", help="for wss://, the certificate to trust")
    parser.add_argument("--curve-key", metavar="FILE", help="for tcp://, the server's public key")
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="with no token, trust a server of another user of this machine",
    )
    parser.epilog = "The token, if the other side has one, is read from STEPWIRE_TOKEN."
