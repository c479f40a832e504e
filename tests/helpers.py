import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard

ROOT = Path(__file__).parent.parent
GOOD = np.float32([1, 2, 3, 4])
BAD = np.float32([1, 2, -3, 4])


def logarithm(x):
    return jnp.log(x) * 2  # culprit


def failure(fn, /, *args, **kwargs):
    with pytest.raises(nanguard.NumericalInstabilityException) as caught:
        fn(*args, **kwargs)
    return caught.value


def assert_blames_culprit(report, **expected):
    """The origin is a line that ends in `# culprit`, and has the expected fields."""
    assert report.origin is not None, report.reason
    assert report.origin.source.endswith("# culprit"), str(report)
    assert {field: getattr(report.origin, field) for field in expected} == expected


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert getattr(a, "dtype", type(a)) == getattr(b, "dtype", type(b))
        if isinstance(a, jax.Array) and jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert np.shape(a) == np.shape(b)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def named(events, name):
    return [event for event in events if event["event"] == f"nanguard.{name}"]


def mesh(kind=jax.sharding.AxisType.Auto):
    return jax.make_mesh((4,), ("data",), axis_types=(kind,))


def sharded(x, kind=jax.sharding.AxisType.Auto):
    return jax.device_put(x, jax.NamedSharding(mesh(kind), jax.P("data")))


def marked_by_imports(path):
    """A file as a test's parameter, marked if its code imports a framework."""
    found = re.search(
        r"^(import|from) (flax|equinox|keras|diffrax|numpyro)", path.read_text(), re.M
    )
    return pytest.param(path, marks=[pytest.mark.framework] if found else [])


def script(folder, source, name="program.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source))
    return path


def run(*arguments, python=sys.executable, cwd=ROOT, stdin=None, **variables):
    return subprocess.run(
        [python, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in variables.items()}},
        input=stdin,
        capture_output=True,
        text=True,
        timeout=600,
    )
