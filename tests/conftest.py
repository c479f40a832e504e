import os

import jax
import pytest

import nanguard
from nanguard import _trouble

jax.config.update("jax_num_cpu_devices", 4)
pytest.register_assert_rewrite("tests.helpers")


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for name in [name for name in os.environ if name.startswith("NANGUARD")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # subprocesses get one device
    monkeypatch.setattr(_trouble, "reraise_bugs", True)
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
