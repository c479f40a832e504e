"""Which edits are offered, and what trying them leaves behind."""

import dataclasses
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard._diagnosis.fixes import logarithms, running, search
from nanguard._diagnosis.fixes.rule import Form
from tests.fixes.mending import added, load, mended
from tests.helpers import failure

pytestmark = pytest.mark.slow

LOGITS = np.float32([0, 200])
LOG_OF_SOFTMAX = """
    def hook(): pass
    @jax.jit
    def f(x):
        hook()
        return jnp.log(jax.nn.softmax(x))
"""


def report_of(fn, *args, **options):
    return nanguard.diagnose(nanguard.watch(fn, find_fixes=True, **options), *args)


def function(folder, formula, parameters="x"):
    return load(folder, f"@jax.jit\ndef f({parameters}):\n    return {formula}\n").f


def while_an_edit_is_traced(monkeypatch, action):
    note, actions = running.Run.note, [action]

    def noting(run, number, value):
        if run.files != run.originals and actions:
            actions.pop()()
        return note(run, number, value)

    monkeypatch.setattr(running.Run, "note", noting)


def test_a_healthy_call_has_no_fixes():
    assert nanguard.find_fixes(jnp.log, 1.0) == []


@pytest.mark.parametrize(
    ("formula", "limit", "slope"),
    [
        ("x / (1 - jnp.exp(-x))", 1, 0.5),
        ("(1 - jnp.cos(x)) / x**2", 0.5, 0),
        ("jnp.log1p(3 * x) / x", 3, -4.5),
    ],
)
def test_a_removable_zero_by_zero_gets_its_limit_and_no_other_value(
    formula, limit, slope, tmp_path
):
    (fix,) = nanguard.find_fixes(jax.value_and_grad(function(tmp_path, formula)), 0.0)
    assert fix.is_exact
    np.testing.assert_allclose(jax.value_and_grad(mended(fix).f)(0.0), (limit, slope), atol=1e-5)


def test_a_fix_that_chooses_a_value_says_so(tmp_path):
    mean = function(tmp_path, "(x * mask).sum() / mask.sum()", "x, mask")
    (fix,) = nanguard.find_fixes(mean, np.float32([1, 5, 2]), np.zeros(3, bool))
    assert (fix.is_exact, "chooses 0" in fix.explanation) == (False, True)


def test_an_edit_that_moves_the_failure_on_is_followed_by_another(tmp_path):
    source = """
        def f(x):
            first = jnp.log(jax.nn.softmax(x))
            return first + jnp.log(jnp.cosh(x))"""
    (fix,) = nanguard.find_fixes(load(tmp_path, source).f, LOGITS)
    np.testing.assert_allclose(mended(fix).f(LOGITS), [-200, 200 - np.log(2)], rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "x", "setting"),
    [
        ("jnp.sqrt(x - s)", [3, 5], 4),
        ("jnp.arccos(x * s)", [0.5, 1.01], 1),
        ("x / s", [0, 1], 0),
        ("x / (x**2 + s)", [0, 1], 0),
        ("x * s", [np.nan, 1], 1),
        ("jnp.exp(x * s)", [1, 1e4], 1),
    ],
    ids=["root", "arccos", "temperature", "epsilon", "bad data", "outlier"],
)
def test_a_fault_of_the_data_or_a_setting_gets_no_fix(formula, x, setting, tmp_path):
    report = report_of(function(tmp_path, formula, "x, s"), np.float32(x), np.float32(setting))
    assert (report.fixes, bool(report.fix_status)) == ((), True)


def test_a_written_inf_stays_if_float64_would_not_have_chosen_it(tmp_path):
    log_density = function(tmp_path, "jax.nn.softmax(-jnp.where(1e3 + x < 1001, x, -jnp.inf))")
    assert not report_of(log_density, np.float32([0.5, 0.99999])).fixes


def test_a_rule_with_a_wrong_formula_is_turned_down_and_says_why(tmp_path, monkeypatch):
    wrong = Form("jnp.log(jax.nn.softmax(x))", "jax.nn.log_softmax(x) - 9")
    monkeypatch.setattr(logarithms, "DIRECT", [wrong])
    report = report_of(load(tmp_path, LOG_OF_SOFTMAX).f, LOGITS)
    assert not report.fixes
    assert "Turned down log-space: return has -9 where what it was is 0" in report.fix_status


def test_an_installed_library_gets_no_edit(tmp_path, caplog):
    assert nanguard.find_fixes(jax.jit(jnp.log), 0.0) == []
    assert "installed package" in caplog.text


def test_a_file_that_changed_since_its_import_gets_no_edit(tmp_path):
    module = load(tmp_path, LOG_OF_SOFTMAX)
    path = Path(module.__file__)
    path.write_text(path.read_text().replace("softmax(x)", "softmax(2 * x)"))
    report = report_of(module.f, LOGITS)
    assert (report.fixes, "has changed since" in report.fix_status) == ((), True)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_trying_leaves_files_functions_and_caches_alone(is_interrupted, tmp_path, monkeypatch):
    module, traces = load(tmp_path, LOG_OF_SOFTMAX), []
    module.hook = lambda: traces.append(1)
    module.f(LOGITS)

    def state():
        files = {x: x.read_bytes() for x in tmp_path.glob("*.py")}
        return files, module.f.__wrapped__.__code__, dict(vars(module))

    def interrupt():
        raise KeyboardInterrupt

    before = state()
    if is_interrupted:
        while_an_edit_is_traced(monkeypatch, interrupt)
        with pytest.raises(KeyboardInterrupt):
            nanguard.find_fixes(module.f, LOGITS)
    else:
        assert nanguard.find_fixes(module.f, LOGITS)
    traces.clear()
    assert (state(), module.f(LOGITS)[0], traces) == (before, -np.inf, [])
    assert jax.jit(lambda x: module.f(x))(LOGITS)[0] == -np.inf


def test_another_thread_runs_the_unedited_code_meanwhile(tmp_path, monkeypatch):
    module, results = load(tmp_path, LOG_OF_SOFTMAX), []
    thread = threading.Thread(target=lambda: results.append(module.f(np.float32([0, 200, 1]))[0]))
    while_an_edit_is_traced(monkeypatch, lambda: (thread.start(), thread.join()))
    assert nanguard.find_fixes(module.f, LOGITS)
    assert results == [-np.inf]


def test_the_search_stops_at_the_timeout_and_keeps_the_origin(tmp_path, monkeypatch):
    start = search._Search.run

    def late(self):
        self.budget._deadline = 0
        start(self)

    monkeypatch.setattr(search._Search, "run", late)
    report = report_of(load(tmp_path, LOG_OF_SOFTMAX).f, LOGITS)
    assert (report.origin.primitive, report.fixes) == ("log", ())
    assert "diagnose_timeout" in report.fix_status


def test_the_default_report_tries_nothing_and_says_how_to_ask(tmp_path, monkeypatch):
    monkeypatch.delattr(running.Run, "trace")
    report = failure(nanguard.watch(load(tmp_path, LOG_OF_SOFTMAX).f), LOGITS).report
    assert (report.fixes, "`find_fixes=True`" in str(report)) == ((), True)
    assert nanguard.diagnose(jax.jit(jnp.sqrt), -5.0).fix_status is None


def test_the_diff_is_in_the_report_its_event_and_its_page(tmp_path, events):
    source = LOG_OF_SOFTMAX.replace("(x))", "(x))  # <script>")
    report = failure(nanguard.watch(load(tmp_path, source).f, find_fixes=True), LOGITS).report
    (fix,) = report.fixes
    assert "+    return jax.nn.log_softmax(x)" in str(report)
    assert list(events[-1]["fixes"]) == [dataclasses.asdict(fix)]
    assert nanguard.Report.from_dict(report.to_dict()).fixes == (fix,)
    assert "<ins>+    return jax.nn.log_softmax(x)  # &lt;script&gt;" in report._repr_html_()


STEPS = {
    "jit": """
        @jax.jit
        def step(w, x):
            return w - jax.grad(lambda w: -jnp.log(jax.nn.softmax(w * x))[0])(w)
        def run(x): step(jnp.ones(2), x)""",
    "nnx": """
        from flax import nnx
        class Model(nnx.Module):
            def __init__(self): self.w = nnx.Param(jnp.ones(2))
        @nnx.jit
        def step(model, x):
            grads = nnx.grad(lambda m: -jnp.log(jax.nn.softmax(m.w * x))[0])(model)
            model.w[...] -= grads.w[...]
        def run(x): step(Model(), x)""",
    "equinox": """
        import equinox as eqx
        @eqx.filter_jit
        def step(w, x, name):
            return w - jax.grad(lambda w: -jnp.log(jax.nn.softmax(w * x))[0])(w)
        def run(x): step(jnp.ones(2), x, "text")""",
}


@pytest.mark.framework
@pytest.mark.parametrize(("kind", "by_switch"), [("jit", True), ("nnx", False), ("equinox", False)])
def test_a_training_step_gets_its_fix(kind, by_switch, tmp_path, monkeypatch):
    monkeypatch.setenv("NANGUARD_FIND_FIXES", "1")
    if by_switch:
        nanguard.enable()
    module = load(tmp_path, STEPS[kind])
    module.step = module.step if by_switch else nanguard.watch(module.step)
    report = failure(module.run, LOGITS).report
    assert report.fixes, report.fix_status
    assert "log_softmax" in added(report.fixes[0])


def test_a_hint_does_not_advise_the_function_that_is_called_already():
    attend = jax.jit(lambda x: jax.nn.softmax(jnp.where(x > 2, x, -1e9)))
    assert "Write" not in nanguard.diagnose(attend, jnp.ones(2, jnp.float16)).hint
