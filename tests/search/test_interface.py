"""`find_failures` and `assert_stays_finite`, as they are called."""

import functools
import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard._search import descent
from nanguard._tools import search
from nanguard.testing import assert_stays_finite
from tests.helpers import failure

X = np.float32([2, 3])
find = functools.partial(nanguard.find_failures, max_calls=100)


def scaled(x, scale=2.0, power=1):
    return x**power / scale


def test_a_witness_has_the_examples_types_and_a_full_report():
    (witness,) = find(scaled, [jnp.asarray(X)], {"scale": 4.0, "power": 2})
    assert (witness.kwargs, type(witness.kwargs["scale"])) == ({"scale": 0, "power": 2}, float)
    assert isinstance(witness.args[0], jax.Array) and witness.report.cause == "pole"
    assert str(witness).startswith("Changed from the example: scale is 0 (was 4)\nInf in scaled")


def test_the_users_arrays_are_not_donated_by_the_search_or_through_a_witness():
    step, state = jax.jit(scaled, donate_argnums=0), jnp.asarray(X)
    step(*find(step, (state, 2.0))[0].args)
    np.testing.assert_array_equal(state, X)


def test_fixed_and_within_take_globs_and_last_keys():
    def fn(batch):
        return batch["x"] / batch["scale"]

    batch = {"x": jnp.asarray(X), "scale": jnp.float32(2)}
    assert find(fn, (batch,), fixed="scale") == find(fn, (batch,), within={"*sc*": (1, 2)}) == []
    assert find(fn, (batch,), fixed=["batch['x']"])


def test_a_static_float_is_left_alone_and_an_int_is_searched_if_it_has_a_range():
    assert find(jax.jit(scaled, static_argnums=1), (X, 2.0)) == []
    assert find(jax.jit(scaled), (X, 2)) == []
    assert find(jax.jit(scaled), (X, 2), within={"scale": (0, 4)})[0].args[1] == 0


def test_a_watched_function_brings_its_options_and_logs_nothing(events):
    assert find(nanguard.watch(jax.jit(jnp.log), allow_inf=True), (X,)) == []
    assert find(nanguard.watch(jax.jit(jnp.log), on_error="warn"), (X,))
    assert events == []


def test_arguments_that_the_function_refuses_are_no_witness():
    def checked(x):
        nanguard.check((x > 0).all(), "x must be positive")
        return jnp.log(x)

    assert find(jax.jit(checked), (X,)) == []


def test_an_example_that_fails_is_its_own_witness():
    (witness,) = find(jax.jit(jnp.log), (-X,))
    assert "fails as it is" in witness.change


def test_the_assertion_raises_with_the_change_and_the_arguments():
    error = failure(assert_stays_finite, jax.jit(scaled), (X, 2.0), max_calls=100)
    assert str(error).startswith("Changed from the example: scale is 0")
    assert "find_fixes=True" not in str(failure(assert_stays_finite, jax.jit(jnp.log), (X,)))
    assert (error.inputs[0][1], error.report.origin.primitive) == (0, "div")
    assert_stays_finite(jax.jit(scaled), (X, 2.0), fixed="scale", max_calls=100)


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        (X, {}, r"write \(x,\)"),
        ((X,), {"kwargs": 2.0}, "one tuple"),
        ((X,), {"fixed": "y"}, "matches no argument. Nearest: x"),
        ((X,), {"fixed": 0}, "must name leaves"),
        ((X,), {"fixed": "*"}, "No argument is left"),
        ((X,), {"within": (0, 1)}, "dict of ranges"),
        ((X,), {"within": {"x": (3, 1)}}, r"\(low, high\)"),
        ((X,), {"within": {"x": (0, np.nan)}}, r"\(low, high\)"),
        ((X,), {"within": {"x": (0, 1)}}, "x goes from 2 to 3"),
        ((X,), {"max_calls": 0}, "max_calls must be"),
        ((X,), {"seed": "a"}, "seed must be"),
        ((X, "text"), {}, "Cannot search scaled"),
    ],
)
def test_a_bad_option_says_what_to_do(args, options, words):
    with pytest.raises(nanguard.NanguardError, match=words):
        nanguard.find_failures(scaled, args, **options)


def test_an_interrupt_keeps_what_was_found_and_never_passes_a_test(monkeypatch, caplog):
    def interrupt(trials):
        raise KeyboardInterrupt

    monkeypatch.setattr(descent, "descend", interrupt)
    assert "is 0" in find(jax.jit(jnp.log), (X,))[0].change and "interrupted" in caplog.text
    for search_in in (find, assert_stays_finite):
        with pytest.raises(KeyboardInterrupt):
            search_in(jnp.sin, (X,), max_calls=100)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_search_shows_progress_on_a_terminal_alone(is_terminal, monkeypatch):
    (stream := io.StringIO()).isatty = lambda: is_terminal
    monkeypatch.setattr(search, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stream)
    find(jnp.sin, (X,))
    assert ("searching sin: 40 calls" in stream.getvalue()) == is_terminal


def test_a_function_with_nothing_to_check_does_not_pass():
    with pytest.raises(nanguard.NanguardError, match="returns no floats"):
        assert_stays_finite(lambda x: jnp.log(x).argmax(), (X,))
