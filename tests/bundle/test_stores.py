"""Bundles in object stores, which differ from a disk in what they allow."""

import fsspec
import jax
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import nanguard
from tests.helpers import BAD, failure, logarithm

STEP = jax.jit(logarithm)


class WriteOnly(MemoryFileSystem):
    """Its one bucket takes uploads and nothing else. As on S3, a folder makes a bucket."""

    protocol = "writeonly"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("writeonly://"))

    def _open(self, path, mode="rb", **options):
        if not path.startswith("/bucket/"):
            raise FileNotFoundError("The specified bucket does not exist")
        return super()._open(path, mode, **options) if mode == "wb" else self.ls(path)

    def ls(self, *args, **kwargs):
        raise PermissionError("Access Denied")

    def mkdir(self, *args, **kwargs):
        pytest.fail("a bucket was created")

    rm = rm_file = cp_file = ls
    makedirs = mkdirs = mkdir


def location(url):
    notes = getattr(failure(nanguard.watch(STEP, bundle_dir=url), BAD), "__notes__", [""])
    return notes[0].removeprefix("Crash bundle: ")


@pytest.mark.parametrize("cache", ["", "simplecache::"])
def test_a_store_that_allows_only_writes_gets_the_bundle_and_no_new_bucket(cache, caplog):
    fsspec.register_implementation("writeonly", WriteOnly, clobber=True)
    written = location(f"{cache}writeonly://bucket/crashes").replace("writeonly", "memory")
    assert nanguard.load_bundle(written).report.origin.primitive == "log"
    assert location(f"{cache}writeonly://mistyped/crashes") == ""
    assert "The specified bucket does not exist" in caplog.text


def test_brackets_in_a_url_are_no_glob():
    assert nanguard.load_bundle(location("memory://bucket/run[lr=1]/crashes")).inputs is not None


def test_real_folders_are_made_below_one_that_exists(tmp_path):
    class Server(DirFileSystem):
        protocol = "server"

        def __init__(self, **options):
            super().__init__(str(tmp_path), LocalFileSystem())

    fsspec.register_implementation("server", Server, clobber=True)
    (tmp_path / "home").mkdir()
    assert nanguard.load_bundle(location("server://home/run/crashes")).inputs is not None
