"""Runs each rule's own edit on each of its examples, and holds the result against float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard._diagnosis.fixes import catalogue, logarithms, search
from tests.fixes.mending import load, mended

pytestmark = pytest.mark.slow

# The optional arguments that formulas pass on, for an example that leaves them out.
OMITTED = {
    "keep": False,
    "mask": None,
    "axis": None,
    "loc": 0,
    "scale": 1,
    "order": None,
    "ddof": 0,
}
# These examples name their dtypes, so 64 bits do not reach them.
TRUE = {
    "wider-float": [np.array([300 * 300 / 512, 4 / 512])],
    "float-for-integer": [np.sqrt([70000 * 40000, 80000])],
}


def arrays_of(form):
    return {name: np.float32(x) for name, x in form.example.items() if isinstance(x, list)}


def source(form, formula, numbers):
    """A module whose `f` computes the formula from the example's arrays."""
    expressions = [f"{k} = {x}" for k, x in form.example.items() if isinstance(x, str)]
    for name, number in numbers.items():
        formula = re.sub(rf"(?<!\.)\b{name}\b(?!=[^=])", repr(number), formula)
    *named, last = formula.split("; ")
    lines = [*expressions[::-1], *named, f"result = {last}", f"return {form.then}(result)"]
    imports = "from jax.scipy import special, stats\n" + "import optax\n" * ("optax" in formula)
    return f"{imports}def f({', '.join(arrays_of(form))}):\n" + "".join(f"  {x}\n" for x in lines)


def before_and_after(form):
    numbers = {k: x for k, x in form.example.items() if not isinstance(x, list | str)}
    omitted = {k: x for k, x in OMITTED.items() if k not in form.example and f"={k}" in form.before}
    omitted |= {"axis": -1} if "axis" in omitted and "softmax(" in form.before else {}
    before = re.sub(r", \w+=(\w+)", lambda x: "" if x[1] in omitted else x[0], form.before)
    return source(form, before, numbers), source(form, form.after, numbers | omitted)


def with_gradient(f):
    def total(*args):
        value = f(*args)
        return (value * jnp.linspace(1, 2, value.size).reshape(value.shape)).sum(), value

    def step(*args):
        grads, value = jax.grad(total, range(len(args)), has_aux=True)(*args) if args else ((), f())
        return value, *grads

    return step


def without_gradient(f):
    return lambda *args: (f(*args),)


def in_float64(step, args, shift=0):
    with jax.enable_x64(True):
        wide = (np.float64(x) + shift * np.linspace(1, 2, x.size).reshape(x.shape) for x in args)
        return [np.asarray(x) for x in jax.jit(step)(*wide)]


def assert_close(found, wanted, floor=1e-30):
    for x, y in zip(found, wanted, strict=True):
        y = np.asarray(y, float)
        slack = 1e-4 * min(np.abs(y).max(), 1) + floor
        np.testing.assert_allclose(np.asarray(x, float), y, 4e-3, slack, equal_nan=False)


def examples():
    for rule in catalogue.RULES:
        for number, form in enumerate(rule.forms):
            marks = [pytest.mark.framework] if "optax" in form.before else []
            yield pytest.param(rule, form, id=f"{rule.name}-{number}", marks=marks)


@pytest.mark.parametrize(("rule", "form"), list(examples()))
def test_a_rule_mends_its_example(rule, form, tmp_path, monkeypatch):
    before, after = (load(tmp_path, text) for text in before_and_after(form))
    step_of = without_gradient if form.under_grad is False else with_gradient
    args = list(arrays_of(form).values())
    monkeypatch.setattr(search, "RULES", [rule])
    report = nanguard.diagnose(nanguard.watch(step_of(before.f), find_fixes=True), *args)
    assert report.fixes, report.fix_status
    fix = report.fixes[0]
    assert (fix.rule, fix.file) == (rule.name, before.__file__)
    assert fix.is_exact or not rule.is_exact

    found = jax.jit(step_of(mended(fix).f))(*args)
    assert all(np.isfinite(x).all() for x in found)
    true = TRUE.get(rule.name) or in_float64(step_of(before.f), args)
    if form.gives is not None:  # the first element fails, and the last is healthy
        np.testing.assert_allclose(np.ravel(found[0])[0], form.gives, rtol=2e-3, atol=1e-9)
        healthy = [(x[-1], y[-1]) for x, y in zip(found, true, strict=True) if x.ndim]
        healthy = [pair for pair in healthy if np.isfinite(pair[1]).all()]
        assert_close([x for x, _ in healthy], [y for _, y in healthy], floor=1e-6)
    elif all(np.isfinite(x).all() for x in true):
        assert_close(found, true)
    else:
        assert_close(found, in_float64(step_of(before.f), args, shift=1e-5), floor=1e-4)

    # The form that a hint and the manual show does the same as the edit.
    if form in logarithms.INWARD:  # these hand the log on, and another form then mends it
        assert_close(in_float64(step_of(after.f), args), found)
    else:
        assert_close(jax.jit(step_of(after.f))(*args), found)
