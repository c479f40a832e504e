"""How a glob finds its leaves, and what is said of one that finds none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from tests.helpers import BAD, GOOD, failure, named, run, script

ROUTES = {
    "jit": lambda watch, f: watch(jax.jit(f)),
    "plain": lambda watch, f: watch(f),
    "ahead of time": lambda watch, f: watch(jax.jit(f)).lower(GOOD).compile(),
}
routes = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def metrics(x):
    return x, {"loss": x.sum(), "debug": jnp.log(x), "inner": {"debug_2": jnp.log(x + 9)}}


def said(events):
    return [event["message"] for event in named(events, "warning") if event["kind"] == "unchecked"]


@routes
def test_a_leaf_can_be_named_by_its_last_key(route):
    step = route(nanguard.watch(spikes="loss", ignore="debug"), metrics)
    for _ in range(30):
        step(BAD)
    assert failure(step, GOOD * 9).report.reason.startswith("return[1]['loss'] is 90")
    (array,) = failure(step, BAD * 4).report.arrays
    assert array.path == "return[1]['inner']['debug_2']"


def test_a_last_key_holds_inside_another_trace_and_in_a_bundle(tmp_path):
    jax.block_until_ready(jax.jit(nanguard.watch(metrics, ignore="debug"))(BAD))
    step = nanguard.watch(jax.jit(metrics), ignore="debug", bundle_dir=tmp_path)
    failure(step, BAD * 4)
    assert len(nanguard.load_bundle(*tmp_path.iterdir()).replay().arrays) == 1
    assert nanguard.audit(step, BAD).outputs_finite


def test_a_glob_that_matches_a_path_is_not_tried_as_a_key():
    step = nanguard.watch(jax.jit(lambda x: {"x": jnp.log(x)}), allow_inf="x")
    assert failure(step, GOOD * 0).report.arrays[0].path == "return['x']"


@pytest.mark.parametrize("by_switch", [False, True])
@pytest.mark.parametrize("variable", ["SPIKES", "IGNORE", "ALLOW_INF"])
def test_each_glob_of_a_variable_that_matches_nothing_is_named(
    variable, by_switch, monkeypatch, events
):
    monkeypatch.setenv(f"NANGUARD_{variable}", "lose, loss, *grad*")
    if by_switch:
        nanguard.enable()
    step = jax.jit(metrics) if by_switch else nanguard.watch(jax.jit(metrics))
    for _ in range(40):
        step(GOOD)
    option = variable.lower()
    assert [x.split()[0] for x in said(events)] == [f"{option}='lose'", f"{option}='*grad*'"]


def test_under_the_switch_a_glob_need_only_match_in_one_function(monkeypatch, events):
    monkeypatch.setenv("NANGUARD_IGNORE", "debug, other, neither")
    monkeypatch.setenv("NANGUARD_ONLY", "metrics, <lambda>, train")
    monkeypatch.setenv("NANGUARD_EXCLUDE", "metircs")
    with nanguard.enable():
        jax.jit(metrics)(GOOD), jax.jit(lambda x: {"other": x})(GOOD)
    assert [message.split()[0] for message in said(events)] == [
        "ignore='neither'",
        "NANGUARD_ONLY='train'",
        "NANGUARD_EXCLUDE='metircs'",
    ]


def test_the_switch_says_which_training_step_has_no_limit(monkeypatch, events):
    nanguard.enable(spikes="loss")
    steps = jax.jit(metrics), jax.jit(lambda x: {"error": x.sum()})
    for step in np.repeat(steps, 20):
        step(GOOD)
    assert said(events)[0].endswith("<lambda>. It has: return['error']")


@pytest.mark.slow
def test_a_dump_that_names_no_function_is_told_at_exit(tmp_path):
    program = script(tmp_path, "import jax, nanguard; nanguard.watch(jax.jit(abs))(1.0)")
    done = run(program, NANGUARD_DUMP=tmp_path, NANGUARD_DUMP_ONLY="ab")
    assert "NANGUARD_DUMP_ONLY='ab' matches no function that ran. Nearest: abs." in done.stderr
