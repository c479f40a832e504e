"""Small things about files that several writers share."""

import os
import re


def safe_name(text: str) -> str:
    """Part of a file name, made from a user's text: it cannot leave its folder, or hide in it."""
    return re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")[-60:] or "step"


def append_line(path: str | os.PathLike[str], line: str) -> None:
    """Append in one unbuffered write, so that neither other processes nor a crash can split it."""
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with open(path, "ab", buffering=0) as file:
        file.write(line.encode() + b"\n")
