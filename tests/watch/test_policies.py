import dataclasses
import os
import pty
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard._diagnosis import investigate
from tests import training
from tests.helpers import (
    BAD,
    GOOD,
    assert_blames_culprit,
    assert_same_bits,
    failure,
    logarithm,
    named,
    script,
)

donation = pytest.mark.parametrize("donate", [(), 0])


@donation
def test_warn_gives_the_bare_steps_outputs(donate, events):
    bare = jax.jit(training.step, donate_argnums=donate)
    state = training.train(nanguard.watch(bare, on_error="warn"), 6, poisoned={3})
    jax.tree.map(np.testing.assert_array_equal, state["opt"], training.train(bare, 6, {3})["opt"])
    assert_blames_culprit(nanguard.Report.from_dict(named(events, "failure")[0]))


def test_a_callable_decides():
    reports = []
    assert jnp.isnan(nanguard.watch(jax.jit(logarithm), on_error=reports.append)(BAD)[2])
    assert_blames_culprit(reports[0])
    with pytest.raises(SystemExit):
        nanguard.watch(jax.jit(logarithm), on_error=sys.exit)(BAD)


def test_debug_without_a_terminal_raises():
    assert_blames_culprit(failure(nanguard.watch(logarithm, on_error="debug"), BAD).report)


@pytest.mark.slow
def test_debug_on_a_terminal_has_the_operands_at_hand(tmp_path):
    program = script(
        tmp_path,
        """
        import jax, jax.numpy as jnp, nanguard
        nanguard.watch(jax.jit(lambda x: jnp.log(x - 8)), on_error="debug")(jnp.ones(1))
        """,
    )
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"p (report.origin.primitive, float(operands[0][0]))\nc\n")
    result = subprocess.run(
        [sys.executable, program],
        stdin=terminal,
        stdout=terminal,
        stderr=subprocess.PIPE,
        timeout=120,
    )
    os.close(terminal)
    assert "('log', -7.0)" in os.read(keyboard, 1 << 16).decode()
    assert b"NumericalInstabilityException" in result.stderr


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: jax.jit(f, donate_argnums=0), lambda f: f])
def test_skip_restores_the_state_and_moves_the_key_on(wrap):
    step = nanguard.watch(wrap(training.step), on_error="skip")
    bare, state, expected = wrap(training.step), training.new_state(), training.new_state()
    for number in range(7):
        poisoned = number in (2, 3, 5)
        state, loss = step(state, training.batch(number, poisoned))
        assert np.isfinite(loss) != poisoned
        if not poisoned:
            expected, _ = bare(expected, training.batch(number))
    assert_same_bits(state.pop("key"), training.train(bare, 7)["key"])
    assert_same_bits(state, {"params": expected["params"], "opt": expected["opt"]})


@donation
def test_skip_raises_after_max_skips_with_the_good_state(donate):
    bare = jax.jit(training.step, donate_argnums=donate)
    step = nanguard.watch(bare, on_error="skip", max_skips=2)
    error = failure(training.train, step, 9, poisoned={1, 3, 4, 5})
    assert error.report.step == 5
    assert_blames_culprit(error.report)
    assert np.isfinite(error.inputs[0][0]["params"]["w"]).all()


def test_ambiguous_state_is_refused_before_the_first_step():
    bare = jax.jit(lambda w, x: w + logarithm(x), donate_argnums=0)
    weights = jnp.ones(4)
    with pytest.raises(nanguard.NanguardError, match=r"state=\{'w': 'return'\}"):
        nanguard.watch(bare, on_error="skip")(weights, BAD)
    skipped = nanguard.watch(bare, on_error="skip", state={"w": "return"})(weights, BAD)
    np.testing.assert_array_equal(skipped, np.ones(4))


def test_params_and_optimiser_state_as_separate_arguments():
    def step(params, opt, batch):
        state, loss = training.step({**training.new_state(), "params": params, "opt": opt}, batch)
        return loss, state["params"], state["opt"]

    state = training.new_state()
    arguments = state["params"], state["opt"], training.batch(0, poisoned=True)
    assert_same_bits(nanguard.watch(jax.jit(step), on_error="skip")(*arguments)[1:], arguments[:2])


def test_a_thousand_bad_steps_give_one_replay_and_a_handful_of_lines(events, monkeypatch):
    replays, blame = [], investigate.blame
    monkeypatch.setattr(investigate, "blame", lambda *args: replays.append(1) or blame(*args))
    step = nanguard.watch(jax.jit(logarithm), on_error="warn")
    for _ in range(1001):
        step(BAD)
    nanguard.sync()
    assert (len(replays), len(named(events, "failure"))) == (1, 1)
    assert len(events) <= 8
    assert sum(event["count"] for event in named(events, "repeated")) == 1000
    assert step.last_report.step == 1000


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Holder:
    w: object


def in_a_dict(state, x):
    state["before"], state["w"] = state["w"], state["w"] + logarithm(x).sum()
    state["count"] += 1


def returned_too(state, x):
    in_a_dict(state, x)
    return dict(state)


def in_numpy(state, x):
    state["w"] += np.asarray(logarithm(x).sum())


def in_an_attribute(state, x):
    state["held"].w = state["w"] = state["w"] + logarithm(x).sum()
    return state


@pytest.mark.parametrize("fn", [in_a_dict, returned_too, in_numpy, in_an_attribute])
def test_skip_undoes_what_a_plain_step_changed_in_place(fn):
    def train(step, batches):
        state = {"w": np.ones(2), "before": np.zeros(2), "count": 0, "held": Holder(np.ones(2))}
        results = [step(state, x) for x in batches]
        return state, results[-1]

    skipping = nanguard.watch(fn, on_error="skip")
    assert_same_bits(train(skipping, [GOOD, GOOD, GOOD, BAD]), train(fn, [GOOD] * 3))


def test_a_weak_scalar_is_a_setting_unless_one_comes_back():
    def learns(w, scale, x):
        return w + logarithm(x).sum(), scale * 2

    def is_told(w, rate, x):
        return w + rate * logarithm(x).sum(), logarithm(x).sum()

    with pytest.raises(nanguard.NanguardError, match=r"'scale': 'return\[1\]'"):
        nanguard.watch(jax.jit(learns), on_error="skip")(jnp.ones(2), jnp.array(1.0), BAD)
    w, loss = nanguard.watch(jax.jit(is_told), on_error="skip")(jnp.ones(2), 0.1, BAD)
    assert w.tolist() == [1, 1] and np.isnan(loss)


def _in_a_loop(key):
    return jax.lax.fori_loop(0, 2, lambda _, key: jax.random.split(key)[0], key)


def _in_a_branch(key):
    return jax.lax.cond(key[0] < 99, lambda key: jax.random.fold_in(key, 1), lambda key: key, key)


SKIPPING = {
    "jit": lambda watch, f: watch(jax.jit(f)),
    "donating": lambda watch, f: watch(jax.jit(f, donate_argnums=0)),
    "plain": lambda watch, f: watch(f),
    "traced": lambda watch, f: jax.jit(watch(f)),
}


@pytest.mark.parametrize("route", SKIPPING.values(), ids=SKIPPING)
@pytest.mark.parametrize("advance", [_in_a_loop, _in_a_branch])
def test_a_raw_key_is_known_by_its_use(advance, route):
    def step(state, x):
        noise = jax.random.normal(jax.random.fold_in(state["a"], state["hits"][0]))
        w = state["w"] + noise * logarithm(x).sum()
        return jax.tree.map(lambda x: x + 1, state) | {"w": w, "a": advance(state["a"])}

    state = {"w": jnp.ones(3), "a": jax.random.PRNGKey(0), "hits": jnp.zeros(2, "uint32")}
    state["key_count"] = jnp.uint32(0)
    state = route(nanguard.watch(on_error="skip"), step)(state, BAD)
    assert [*state["hits"].tolist(), state["key_count"]] == [0, 0, 0]
    assert_same_bits(state["a"], advance(jax.random.PRNGKey(0)))
