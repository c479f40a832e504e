"""Small things about files that several writers share."""

import contextlib
import os
import re

from nanguard._errors import UsageError, import_extra


def safe_name(text: str) -> str:
    """Part of a file name, made from a user's text: it cannot leave its folder, or hide in it."""
    return re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")[-60:] or "step"


def append_line(path: str | os.PathLike[str], line: str) -> None:
    """Append in one unbuffered write, so that neither other processes nor a crash can split it."""
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with open(path, "ab", buffering=0) as file:
        with contextlib.suppress(ImportError, OSError):  # not every system has locks
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)  # or another's line might look unfinished
        data = (b"\n" if _ends_mid_line(path) else b"") + line.encode() + b"\n"
        if file.write(data) != len(data):
            raise OSError(f"only part of a line could be written to {path}")


def _ends_mid_line(path: str | os.PathLike[str]) -> bool:
    """As it does if a disk filled up during a write. The next line must not run on from that."""
    if not os.path.isfile(path):  # to read a pipe would take from its reader
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:  # it may be empty, or write-only
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"
    return False


def path_or_url(folder: str | os.PathLike[str]) -> str:
    """A local folder as an absolute path; any other as a URL that fsspec can open."""
    if not (url := as_url(folder)):
        return local_path(folder)
    fsspec = import_extra("fsspec", "remote")
    try:
        for protocol in url.partition("://")[0].split("::"):
            fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot use {url}: {error}") from error
    return fsspec.core.strip_protocol(url) if url.startswith(("file:", "local:")) else url


def local_path(path: str | os.PathLike[str]) -> str:
    if url := as_url(path):
        raise UsageError(f"{url} is a URL, and this takes only a local path.")
    return os.path.abspath(os.path.expanduser(path))


def as_url(path: str | os.PathLike[str]) -> str | None:
    """None for a local path. `pathlib` turns `gs://` into `gs:/`, so that is a URL too."""
    found = re.fullmatch(r"(\w[\w+.:-]+):(/+)(.*)", os.fspath(path))
    if found is None:
        return None
    return (
        found[0] if found[2] != "/" else f"{found[1]}://{'/' * found[1].endswith('file')}{found[3]}"
    )
