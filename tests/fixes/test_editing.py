"""Where an edit can be made, and how it is written."""

import codecs

import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from tests.fixes.mending import HEADER, added, load, mended
from tests.helpers import run

pytestmark = pytest.mark.slow

LOGITS = np.float32([0, 200])
TRUE = [-200, 0]

PLACES = {
    "lambda": "f = lambda x: jnp.log(jax.nn.softmax(x))",
    "two lambdas on a line": "g, f = lambda y: jnp.log(y), lambda x: g(jax.nn.softmax(x))",
    "method": """
        class Head:
            def __call__(self, x):
                return jnp.log(jax.nn.softmax(x))
        head = Head()
        def f(x): return head(x)""",
    "closure": """
        def make(scale):
            def f(x):
                return jnp.log(jax.nn.softmax(x * scale))
            return f
        f = make(1.0)""",
    "decorated": """
        @jax.jit
        @jax.checkpoint
        def f(x):
            return jnp.log(jax.nn.softmax(x))""",
    "scan": """
        def f(x):
            return jax.lax.scan(lambda c, y: (c, jnp.log(jax.nn.softmax(y))), 0, x[None])[1][0]""",
    "across lines": """
        def f(x):
            weights = jnp.exp(x - x.max())
            total = weights.sum()
            weights /= total
            return jnp.log(weights)""",
    "through a helper": """
        def probabilities(z, temperature=1.0):
            return jax.nn.softmax(z / temperature)
        def f(x):
            return jnp.log(probabilities(x))""",
    "in a helper": """
        def surprise(p):
            return jnp.log(p)
        def f(x):
            return surprise(jax.nn.softmax(x))""",
    "attribute": """
        class Categorical:
            def __init__(self, scores):
                self.logits, self.probs = scores, jax.nn.softmax(scores)
            def log_probs(self):
                return jnp.log(self.probs)
        def f(x): return Categorical(x).log_probs()""",
    "property": """
        class Categorical:
            def __init__(self, scores):
                self.logits = scores
            @property
            def probs(self):
                return jax.nn.softmax(self.logits)
            def log_probs(self):
                return jnp.log(self.probs)
        def f(x): return Categorical(x).log_probs()""",
    "overwritten variable": """
        def f(x):
            x = jax.nn.softmax(x)
            return jnp.log(x)""",
}
FRAMEWORKS = {
    "linen": """
        import flax.linen as nn
        class Head(nn.Module):
            @nn.compact
            def __call__(self, x):
                return jnp.log(nn.softmax(x + self.param("bias", nn.initializers.zeros, 2)))
        def f(x): return Head().apply({"params": {"bias": jnp.zeros(2)}}, x)""",
    "nnx": """
        from flax import nnx
        class Head(nnx.Module):
            def __init__(self): self.bias = nnx.Param(jnp.zeros(2))
            def __call__(self, x): return jnp.log(nnx.softmax(x + self.bias[...]))
        def f(x): return Head()(x)""",
    "equinox": """
        import equinox as eqx
        class Head(eqx.Module):
            bias: jax.Array
            def __call__(self, x): return jnp.log(jax.nn.softmax(x + self.bias))
        f = eqx.filter_jit(lambda x: Head(jnp.zeros(2))(x))""",
}


@pytest.mark.parametrize(
    "source",
    [
        *(pytest.param(x, id=name) for name, x in PLACES.items()),
        *(pytest.param(x, id=name, marks=pytest.mark.framework) for name, x in FRAMEWORKS.items()),
    ],
)
def test_a_fault_is_mended_wherever_it_is_written(source, tmp_path):
    (fix,) = nanguard.find_fixes(load(tmp_path, source).f, LOGITS)
    assert fix.is_exact
    np.testing.assert_allclose(mended(fix).f(LOGITS), TRUE)


@pytest.mark.parametrize(
    ("imports", "formula", "edit"),
    [
        ("from jax import numpy as np, nn", "np.log(nn.softmax(x))", "return nn.log_softmax(x)"),
        ("import jax as j", "j.numpy.log(j.nn.softmax(x))", "return j.nn.log_softmax(x)"),
        (
            "from jax.numpy import log\nfrom jax.nn import softmax",
            "log(softmax(x))",
            "import jax\nreturn jax.nn.log_softmax(x)",
        ),
    ],
)
def test_an_edit_uses_the_names_that_the_file_imports(imports, formula, edit, tmp_path):
    module = load(tmp_path, f"{imports}\ndef f(x):\n    return {formula}\n".encode())
    names = set(vars(module))
    (fix,) = nanguard.find_fixes(module.f, LOGITS)
    assert (added(fix), set(vars(module))) == (edit, names)
    np.testing.assert_allclose(mended(fix).f(LOGITS), TRUE)


@pytest.mark.parametrize(
    ("newline", "indent", "encoding", "start"),
    [
        ("\r\n", "    ", "utf-8", codecs.BOM_UTF8),
        ("\n", "\t", "utf-8", b""),
        ("\n", "  ", "latin-1", b"# coding: latin-1\n"),
    ],
)
def test_an_edit_keeps_the_layout_of_its_file(newline, indent, encoding, start, tmp_path):
    def saved(*body):
        text = HEADER + "def f(é):\n" + "\n".join(indent + line for line in body)
        return start + text.replace("\n", newline).encode(encoding)

    module = load(tmp_path, saved("# Größe", "return é / (é + é).sum()  # no end of line"))
    (fix,) = nanguard.find_fixes(module.f, jnp.zeros(2))
    with open(mended(fix, encoding).__file__, "rb") as file:
        assert file.read() == saved(
            "# Größe",
            "divisor = (é + é).sum()",
            "return é / jnp.where(divisor == 0, 1, divisor)  # no end of line",
        )


def test_a_new_variable_does_not_take_the_name_of_another(tmp_path):
    source = "def f(x, divisor):\n    return x / (x + x).sum() + divisor\n"
    (fix,) = nanguard.find_fixes(load(tmp_path, source).f, jnp.zeros(2), jnp.ones(2))
    np.testing.assert_array_equal(mended(fix).f(jnp.zeros(2), 7.0), [7, 7])


def test_a_notebooks_cell_gets_a_diff(tmp_path):
    cells = [
        f"{HEADER}%time pass\ndef f(x):\n    return jnp.log(jax.nn.softmax(x))\n",
        "import nanguard; print(*nanguard.find_fixes(jax.jit(f), jnp.array([0.0, 200])))",
    ]
    (program := tmp_path / "notebook.py").write_text(
        "from IPython import InteractiveShell\n"
        f"for cell in {cells}: InteractiveShell.instance().run_cell(cell, store_history=True)"
    )
    assert "+    return jax.nn.log_softmax(x)" in run(program, IPYTHONDIR=tmp_path).stdout
