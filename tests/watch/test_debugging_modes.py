import json
import traceback

import jax
import jax.numpy as jnp
import pytest

import nanguard
from tests import training
from tests.helpers import BAD, GOOD, failure, logarithm


def length(x):
    return jnp.sqrt(jnp.sum(x * x))  # culprit


def in_a_scan(xs):
    return jax.lax.scan(lambda _, x: (None, logarithm(x)), None, xs)[1]


@pytest.mark.parametrize(
    ("fn", "argument", "local"),
    [(logarithm, BAD, BAD.tolist()), (in_a_scan, BAD, -3), (jax.grad(length), GOOD * 0, None)],
)
def test_interpret_raises_from_the_guilty_line(fn, argument, local, monkeypatch):
    monkeypatch.setenv("NANGUARD_INTERPRET", "1")
    error = failure(nanguard.watch(jax.jit(fn)), jnp.asarray(argument))
    assert traceback.extract_tb(error.__traceback__)[-1].line.endswith("# culprit")
    if local is not None:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        assert frame.f_locals["x"].tolist() == local


def test_interpret_lets_print_see_real_values(monkeypatch, capsys):
    monkeypatch.setenv("NANGUARD_INTERPRET", "yes")
    nanguard.watch(jax.jit(lambda x: print(x * 2)))(jnp.asarray(GOOD))
    assert capsys.readouterr().out == "[2. 4. 6. 8.]\n"


def test_dump_writes_one_folder_per_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("NANGUARD_DUMP", str(tmp_path))
    monkeypatch.setenv("NANGUARD_DUMP_ONLY", "st*")
    nanguard.watch(jax.jit(logarithm))(GOOD)
    training.train(nanguard.watch(jax.jit(training.step, donate_argnums=0), at="op:log"), 3)
    (folder,) = tmp_path.iterdir()
    files = {file.name: file.read_text() for file in folder.iterdir()}
    choices = json.loads(files.pop("guard.json"))
    assert "return[0]['params']['w']" in choices["leaves_screened"]
    assert choices["checks_placed"][0].startswith("at='op:log'")
    assert choices["donation"] == "host snapshots and rewind"
    assert choices["compile_seconds"] > 0
    assert len(files) == 5
    assert all(f"jax {jax.__version__}" in text.splitlines()[0] for text in files.values())
    for form in ("jaxpr", "stablehlo"):
        assert "is_finite" in files[f"after.{form}"]
        assert "is_finite" not in files[f"before.{form}"]
