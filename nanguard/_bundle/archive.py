"""The bundle file: an uncompressed zip of `manifest.json` and named blobs."""

import builtins
import contextlib
import datetime
import json
import os
import posixpath
import re
import secrets
import shutil
import tempfile
import time
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from nanguard import _settings
from nanguard._errors import BundleError, import_extra
from nanguard._events import files
from nanguard._events.emitting import process_index
from nanguard._trouble import Contained

FORMAT = 1
MOST_BUNDLES = 20

_MANIFEST = "manifest.json"
_KIND = "nanguard bundle"
_OWN_NAME = re.compile(r"\w+-(\d{8}T\d{6})-p\d+-[0-9a-f]{8}\.nanguard")
_PARTIAL = ".nanguard-partial-"
_ABANDONED_AFTER = 3600.0  # seconds
_SPARE_DISK = 256 << 20  # left free, so that the user's checkpoint may still fit
_TEXT_ALLOWANCE = 64 << 20  # for the manifest and the jaxpr, on top of the size limit


class Manifest(TypedDict, total=False):
    """`manifest.json`, as the reference gives it. A part that is absent is named in `missing`."""

    report: dict[str, Any]
    exhibits: dict[str, Any]
    x64: bool
    ignore: Sequence[str]
    allow_inf: bool | Sequence[str]
    at: Sequence[str]
    arrays: list[dict[str, Any]]
    missing: dict[str, str]
    inputs: list[tuple[str, int]]
    operands: list[tuple[str, int]]
    arguments: dict[str, Any]
    stable: dict[str, Any]
    jaxpr: str
    program: dict[str, Any]


def size_limit() -> int:
    return _settings.BUNDLE_LIMIT_MB.read() << 20


def write(folder: str, name: str, manifest: Manifest, blobs: Mapping[str, Any]) -> str:
    """Write a bundle that appears whole or not at all, and return its path or URL."""
    if files.as_url(folder):
        with tempfile.TemporaryDirectory() as local:
            return _upload(Path(write(local, name, manifest, blobs)), folder)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if shutil.disk_usage(folder).free < sum(map(len, blobs.values())) + _SPARE_DISK:
        raise OSError(f"it would leave less than {_SPARE_DISK >> 20} MB free in {folder}")
    stamp = datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%S")
    stem = f"{files.safe_name(name)}-{stamp}-p{process_index()}-{secrets.token_hex(4)}"
    path = Path(folder, f"{stem}.nanguard")
    descriptor, partial = tempfile.mkstemp(prefix=_PARTIAL, dir=folder)  # for the owner only
    try:
        with open(descriptor, "wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                header = {"kind": _KIND, "format": FORMAT, "blobs": list(blobs)}
                archive.writestr(_MANIFEST, json.dumps({**header, **manifest}, allow_nan=False))
                for blob, data in blobs.items():
                    archive.writestr(blob, data)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # another process may be pruning too
        _prune(path.parent)
    return str(path)


def _upload(bundle: Path, url: str) -> str:
    """Straight to its name: a store makes an upload appear whole, and may allow nothing else."""
    system, folder = _file_system(url)
    caching = import_extra("fsspec.implementations.cached", "remote").CachingFileSystem
    while isinstance(system, caching):  # it would upload with `put_file`
        system = system.fs

    def put() -> None:  # not `put_file`, which makes folders, and so might make a bucket
        with (
            bundle.open("rb") as source,
            system.open(posixpath.join(folder, bundle.name), "wb") as file,
        ):
            shutil.copyfileobj(source, file)

    try:
        put()
    except FileNotFoundError:  # there are real folders there, or there is no such bucket
        if not system.exists(re.sub(r"(?<=[^/])/.*", "", folder)):
            raise
        system.makedirs(folder, exist_ok=True)
        put()
    with Contained(expected=Exception):  # not every store gives times, so this goes by the name's
        names = (_OWN_NAME.fullmatch(posixpath.basename(x)) for x in system.ls(folder, False))
        older = sorted((found[1], found[0]) for found in names if found and found[0] != bundle.name)
        for _, name in older[: 1 - MOST_BUNDLES]:
            system.rm_file(posixpath.join(folder, name))
    return posixpath.join(url, bundle.name)


def _file_system(url: str) -> tuple[Any, str]:
    """Unlike `fsspec.open`, this does not take brackets in a name for a glob."""
    return import_extra("fsspec", "remote").core.url_to_fs(url)  # type: ignore[no-any-return]


def _prune(folder: Path) -> None:
    found = sorted((file.stat().st_mtime, file) for file in folder.iterdir())
    bundles = [file for _, file in found if _OWN_NAME.fullmatch(file.name)]
    abandoned = [
        file
        for modified, file in found
        if file.name.startswith(_PARTIAL) and time.time() - modified > _ABANDONED_AFTER
    ]
    for file in bundles[:-MOST_BUNDLES] + abandoned:
        file.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[Manifest, dict[str, bytes]]:
    """Return the manifest and every blob, each checked against its CRC."""
    url = files.as_url(path) and files.path_or_url(path)
    try:
        system, name = _file_system(url) if url else (builtins, path)
        with system.open(name, "rb") as file, zipfile.ZipFile(file) as archive:
            if _MANIFEST not in archive.namelist():
                raise BundleError(f"{path} is not a nanguard bundle: it has no {_MANIFEST}.")
            _refuse_oversized(path, archive.infolist())
            manifest = json.loads(archive.read(_MANIFEST))
            _refuse_unknown(path, manifest)
            return manifest, {name: archive.read(name) for name in manifest["blobs"]}
    except OSError as error:
        raise BundleError(f"Cannot read {path}: {error.strerror or error}.") from error
    except BundleError:
        raise
    except Exception as error:  # zipfile and json have many ways to say so
        raise BundleError(
            f"{path} is not a nanguard bundle, or is truncated or damaged ({error})."
        ) from error


def _refuse_oversized(path: Any, entries: Iterable[zipfile.ZipInfo]) -> None:
    sizes = {entry: max(entry.file_size, entry.compress_size) for entry in entries}
    manifest = sum(size for entry, size in sizes.items() if entry.filename == _MANIFEST)
    if manifest > _TEXT_ALLOWANCE:
        raise BundleError(f"{path} is too large: its manifest alone is {manifest >> 20} MB.")
    if (total := sum(sizes.values())) > size_limit() + _TEXT_ALLOWANCE:
        raise BundleError(
            f"{path} is too large: it holds {total >> 20} MB. If you trust it, raise "
            f"{_settings.BUNDLE_LIMIT_MB.name} from {size_limit() >> 20}."
        )


def _refuse_unknown(path: Any, manifest: Any) -> None:
    if not (isinstance(manifest, dict) and manifest.get("kind") == _KIND):
        raise BundleError(f"{path} is not a nanguard bundle: its {_MANIFEST} is someone else's.")
    if manifest["format"] > FORMAT:
        raise BundleError(
            f"{path} has bundle format {manifest['format']}, which is newer than this nanguard "
            f"reads ({FORMAT}). Upgrade nanguard."
        )
