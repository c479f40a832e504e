"""An edit is tried on one call. In the others it must hold too, or say that it may not."""

import jax
import numpy as np
import pytest

import nanguard
from tests.fixes.mending import load, mended

pytestmark = pytest.mark.slow

LOGITS = np.float32([0, 200])
CAVEATS = {
    "`link`": """
        def surprise(x, link): return -jnp.log(link(x))
        def f(x): return surprise(x, jax.nn.softmax)""",
    "`self.link`": """
        class Head:
            def __init__(self, link): self.link = link
            def surprise(self, x): return -jnp.log(self.link(x))
        head = Head(jax.nn.softmax)
        def f(x): return head.surprise(x)""",
    "`self.probs`": """
        class Head:
            def probs(self, x): return jax.nn.softmax(x)
            def surprise(self, x): return -jnp.log(self.probs(x))
        class Binary(Head):
            def probs(self, x): return jax.nn.sigmoid(x)
        def f(x): return Head().surprise(x)""",
    "epsilon": """
        def f(x):
            weights = jnp.exp(x)
            return weights @ x / (weights.sum() + 1e-8)""",
    "other callers": """
        def pooled(x):
            weights = jnp.exp(x)
            return weights @ jnp.sin(x), weights.sum()
        def f(x): return jnp.divide(*pooled(x))""",
    "branches": """
        def root(x, keep_all=False):
            roots = jnp.sqrt(x)
            if keep_all:
                return roots
            return jnp.where(x > 0, roots, 0)
        def f(x): return jax.grad(lambda x: root(x).sum())(x)""",
}
NO_CAVEATS = {
    "the only such method": """
        class Head:
            def probs(self, x): return jax.nn.softmax(x)
            def surprise(self, x): return -jnp.log(self.probs(x))
        def f(x): return Head().surprise(x)""",
    "a branch after the change is undone": """
        def root(x, mean=False):
            roots = jnp.sqrt(x)
            roots = jnp.where(x > 0, roots, 0)
            return roots.mean() if mean else roots.sum()
        def f(x): return jax.grad(root)(x)""",
}


@pytest.mark.parametrize("words", CAVEATS)
def test_an_edit_that_may_change_other_calls_is_not_exact_and_says_why(words, tmp_path):
    fix = nanguard.find_fixes(load(tmp_path, CAVEATS[words]).f, LOGITS)[0]
    assert (fix.is_exact, words in fix.explanation) == (False, True)


@pytest.mark.parametrize("name", NO_CAVEATS)
def test_an_edit_that_no_other_call_can_tell_stays_exact(name, tmp_path):
    assert nanguard.find_fixes(load(tmp_path, NO_CAVEATS[name]).f, LOGITS)[0].is_exact


def test_a_limit_is_written_in_terms_of_the_parameters(tmp_path):
    source = """
        def rate(v, k): return v / (1 - jnp.exp(-v / k))
        def f(v): return rate(v, 4.0)"""
    (fix,) = nanguard.find_fixes(load(tmp_path, source).f, LOGITS)
    assert (fix.is_exact, mended(fix).rate(LOGITS, 7.0)[0]) == (True, 7)


@pytest.mark.parametrize("product", ["x[0] ** 2", "x[0] * x[1]", "jnp.prod(x)"])
def test_the_log_of_a_product_still_takes_negative_factors(product, tmp_path):
    module = load(tmp_path, f"def f(x): return jnp.log({product})")
    (fix,) = nanguard.find_fixes(jax.jit(module.f), np.float32([1e-25, 1e-25]))
    np.testing.assert_allclose(mended(fix).f(np.float32([-2, -2])), np.log(4), rtol=1e-6)


def test_a_chosen_value_that_happens_to_be_true_is_not_exact(tmp_path):
    source = """
        import functools
        predict = functools.partial(jax.nn.sigmoid)
        def f(x, y): return (1 - y) * jnp.log(1 - jax.vmap(predict)(x))"""
    fixes = nanguard.find_fixes(load(tmp_path, source).f, np.float32([20, 1]), np.float32([1, 0]))
    assert {fix.is_exact for fix in fixes} == {False}
