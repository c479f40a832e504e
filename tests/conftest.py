import math
import os
import shutil

import jax
import pytest

import nanguard
from nanguard import _trouble
from nanguard._compat import platforms
from nanguard._watch import waiting

jax.config.update("jax_num_cpu_devices", 4)
pytest.register_assert_rewrite("tests.helpers")


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for name in [name for name in os.environ if name.startswith("NANGUARD")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # subprocesses get one device
    monkeypatch.setattr(_trouble, "reraise_bugs", True)
    monkeypatch.setattr(waiting, "_LEAST_LOSS", math.inf)  # or a busy machine would be warned of
    _trouble._say_once.cache_clear()
    yield
    nanguard.disable()
    nanguard.sync()  # no test may leave a failure behind for the next


@pytest.fixture
def events():
    with nanguard.testing.capture_events() as captured:
        yield captured


@pytest.fixture
def as_released(monkeypatch):
    """For tests that cause trouble on purpose: contain it, as users' runs do."""
    monkeypatch.setattr(_trouble, "reraise_bugs", False)


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """The CPU runs what a GPU would be given. JAX keeps that, so watch no shared function."""
    monkeypatch.setattr(platforms, "of_lowering", lambda context: "cuda")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # the tests for an H100 do without it

    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        assert path, "Chromium is missing: `make test` installs it."
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-background-networking"]
        )
