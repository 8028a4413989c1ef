"""Argument types that the commands share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

# (name, action, summary, epilog) → the `add_argument` method of the new command's parser
AddCommand = Callable[..., Callable[..., object]]


def create_integer_parser(minimum: int, maximum: int = 10**9) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not (text.isdecimal() and minimum <= int(text) <= maximum):
            raise argparse.ArgumentTypeError(
                f"{text} is not an integer from {minimum} to {maximum:,}"
            )
        return int(text)

    return parse_integer


def parse_path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path raises for an unknown user
