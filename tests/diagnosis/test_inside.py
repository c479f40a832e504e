"""A model that lives in an installed package."""

import importlib
import sys
import textwrap

import jax
import jax.numpy as jnp
import pytest

import nanguard
from tests.helpers import GOOD, assert_blames_culprit

LIBRARY = """
import jax.numpy as jnp

def dispatch(fn):
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)
    return wrapper

@dispatch
def sqrt(x):
    x = jnp.asarray(x)
    root = jnp.sqrt(x)
    return root

def square_root(x):
    return sqrt(x)

class Weight:
    def __init__(self, value):
        self.value = value

    def __rtruediv__(self, other):
        return other / self.value

def normalise(x):
    spread = square_root(x.mean() - 9)
    return x / spread

class Layer:
    def __init__(self, x):
        self.root = sqrt(-x)

def scale(x):
    return 1 / Weight(x - 1)

def build(x):
    return Layer(x).root

def masked(x, fill):
    return jnp.where(x > 1, x, fill)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "layers.py").write_text(textwrap.dedent(LIBRARY))
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("layers")
    del sys.modules["layers"]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("normalise", "spread = square_root(x.mean() - 9)"),
        ("scale", "return 1 / Weight(x - 1)"),
        ("build", "self.root = sqrt(-x)"),
    ],
)
def test_the_frame_that_computes_is_named_and_not_a_wrapper(library, name, source):
    def step(x):
        return getattr(library, name)(x)  # culprit

    report = nanguard.diagnose(jax.jit(step), GOOD)
    assert_blames_culprit(report)
    inside = report.origin.inside
    assert inside.source == source
    assert f"{inside.function}, at layers.py:{inside.line}" in str(report)
    assert f"layers.py:{inside.line}" in report._repr_html_()
    assert nanguard.Report.from_dict(report.to_dict()) == report


def test_a_call_of_jax_numpy_has_no_inside():
    assert nanguard.diagnose(jax.jit(lambda x: jnp.std(x * 1e30)), GOOD).origin.inside is None


def test_an_inf_that_the_user_hands_to_a_library_is_still_their_mask(library):
    def step(x):
        y = library.masked(x, -jnp.inf)
        return y * (x - 1)  # culprit

    report = nanguard.diagnose(jax.jit(step), GOOD)
    assert_blames_culprit(report)
    assert report.cause == "mask"
