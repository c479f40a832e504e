"""What the search finds, and how it says so."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nanguard
from tests.helpers import mesh, sharded

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X, Y = np.float32(RANDOM.normal(size=(2, 6, 3)))
WEIGHTS = np.float32(RANDOM.choice([-0.1, 0.1], 784))
GREY = np.full(784, 0.5, np.float32)


def changes(fn, *args, **options):
    witnesses = nanguard.find_failures(fn := jax.jit(fn), args, max_calls=600, **options)
    for witness in witnesses:
        assert not all(np.isfinite(x).all() for x in jax.tree.leaves(fn(*witness.args)))
    return [witness.change for witness in witnesses]


def masked_mean(x, mask):
    return (x * mask).sum(-1) / mask.sum(-1)


def attention(x, mask):
    return jax.nn.softmax(jnp.where(mask, x, -jnp.inf))


def path_length(x):
    return jnp.linalg.norm(x[1:] - x[:-1], axis=-1).sum()


def on_each_device(x):
    return jax.shard_map(
        lambda x: 1 / x.sum(keepdims=True),
        mesh=mesh(),
        out_specs=jax.P("data"),
        in_specs=jax.P("data"),
    )(x)


@pytest.mark.parametrize(
    ("fn", "args", "words"),
    [
        (lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True), [X], r"x\[\d\] is all 0"),
        (lambda x: x / jnp.abs(x).max(0), [X], r"x\[:, \d\] is all 0"),
        (masked_mean, [X, np.ones((6, 3))], r"mask\[\d\] is all 0"),
        (attention, [X, np.ones((6, 3), bool)], r"mask\[\d\] is all False"),
        (jax.grad(path_length), [X], r"x\[\d\] equals x\[\d\]"),
        (jax.grad(lambda x, y: jnp.linalg.norm(x - y)), [X, Y], "[xy] equals [xy]"),
        (lambda x: jnp.exp(x), [np.float32([1, 2])], r"x\[\d\] is 90 \(was \d\)"),
        (lambda x: x * x, [np.float16([10, 2])], r"x\[\d\] is 300 \(was \d+\)"),
        (lambda n: 1 / n, [np.int32(7)], r"n is 0 \(was 7\)"),
        (lambda z: z / jnp.abs(z), [np.complex64([1 + 1j, 2])], r"z\[\d\] is 0 .*"),
        (jnp.log, [jax.nn.softmax(X)], r"x\[\d, \d\] is 0, and its row still sums to 1"),
        (on_each_device, [sharded(np.float32([2, 3, 4, 5]))], r"x\[\d\] is 0 .*"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_edit_of_real_data_is_found_and_put_in_words(fn, args, words):
    assert re.fullmatch(words, changes(fn, *args)[0])


def in_a_scan(f):
    return lambda x: lax.scan(lambda total, x: (total + f(x), None), 0.0, x)[0]


def in_a_while(f):
    def body(state):
        i, total, x = state
        return i + 1, total + f(x[i]), x

    return lambda x: lax.while_loop(lambda state: state[0] < len(x), body, (0, 0.0, x))[1]


def in_a_branch(f):
    """The example takes the other one."""
    return lambda x: lax.cond(x[0] < 0, f, lambda x: x, x[1])


def differentiated(f):
    return jax.grad(lambda x: jnp.sum(jnp.sqrt(jnp.abs(1 / f(x)))))


@pytest.mark.parametrize(
    "around", [lambda f: f, in_a_scan, in_a_while, in_a_branch, differentiated]
)
def test_the_search_lands_exactly_on_a_pole_that_no_edit_meets(around):
    fn = around(lambda x: 1 / (x - 37.25))
    assert any("is 37.25" in x for x in changes(fn, np.float32([3, -5])))


def test_a_gradient_leads_where_no_edit_does():
    def loss(image):
        return jnp.log(1 - jax.nn.sigmoid((image - 0.5) @ WEIGHTS))

    assert len(changes(loss, GREY)) == 1
    assert changes(lambda image: loss(jnp.round(image * 255) / 255), GREY) == []


def test_a_function_with_no_derivative_is_still_searched_and_says_so(caplog):
    def fn(x):
        y = jax.pure_callback(lambda x: x + 7.125, jax.typeof(x), x)
        return 1 / y + 1 / x

    assert len(changes(fn, X[0])) == 1
    assert "only tries edits" in caplog.text


def test_each_origin_has_one_witness_and_the_smallest_change_is_first():
    def fn(x, p):
        first = jnp.exp(x[0]) + jnp.exp(x[1])
        return first + jnp.log(p).sum()

    witnesses = nanguard.find_failures(fn, (np.float32([1, -2]), np.float32([0.5, 0.25])))
    assert [x.report.origin.primitive for x in witnesses] == ["log", "exp"]


def test_a_masked_nan_neither_counts_nor_hides_a_failure():
    def fn(x):
        logs = jnp.where(x > 0, jnp.log(x), 0)
        return logs + jnp.sqrt(x + 4) + 1 / x

    assert changes(lambda x: jnp.where(x > 0, jnp.log(x), 0), X) == []
    witnesses = nanguard.find_failures(fn, (np.float32([1, 2]),), within={"x": (-9, 9)})
    assert sorted(x.report.origin.primitive for x in witnesses) == ["div", "sqrt"]


def test_the_same_seed_gives_the_same_list_and_another_seed_another_row():
    found = [changes(lambda x: 1 / x.sum(1), X * 0 + 2, seed=seed)[0] for seed in (0, 0, 1, 2, 3)]
    assert found[0] == found[1] and len(set(found)) > 1


def test_a_loop_that_never_ends_does_not_hang_the_search(caplog):
    def halvings(x):
        return lax.while_loop(lambda y: y < 100, lambda y: y * 2, x)

    assert changes(halvings, np.float32(3)) == []
    assert "short, and did not judge them" in caplog.text


@pytest.mark.framework
def test_an_argument_may_be_a_model_which_stays_as_it_was():
    import equinox as eqx
    from flax import nnx

    def cosine(model, x):
        y = jax.vmap(model)(x)
        return y / jnp.linalg.norm(y, axis=-1, keepdims=True)

    models = (
        (nnx.jit, nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0))),
        (eqx.filter_jit, eqx.nn.Linear(3, 2, use_bias=False, key=jax.random.key(0))),
    )
    for jit, model in models:
        (witness,) = nanguard.find_failures(jit(cosine), (model, X), fixed="x", max_calls=200)
        assert witness.change.startswith("model.") and type(witness.args[0]) is type(model)
        assert np.isnan(cosine(*witness.args)).any() and np.isfinite(cosine(model, X)).all()


def test_a_gradient_leads_all_the_way_to_an_overflow():
    def weight(image):
        score = (image - 0.5) @ WEIGHTS
        return jnp.exp(87.5 + score / 25)

    assert len(changes(weight, GREY)) == 1


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="its CPU compiler fuses across barriers")
def test_a_function_that_is_not_jitted_gets_a_witness_in_its_own_rounding():
    def distance(a, b):
        return jnp.sqrt(a * a + b * b - 2 * a * b)

    witness = nanguard.find_failures(distance, (jnp.asarray(X), jnp.asarray(Y)))[0]
    assert np.isnan(distance(*witness.args)).any()


def test_the_gradient_is_followed_under_explicit_sharding():
    x = sharded(np.float32([3, -5, 4, 6]), jax.sharding.AxisType.Explicit)
    assert "is 37.25" in changes(lambda x: 1 / (x - 37.25), x)[0]


def test_a_failure_that_only_the_compiled_probe_has_is_not_passed_over_in_silence(caplog):
    def fn(x):
        return jnp.log(x) if isinstance(x, jax.core.Tracer) else x

    assert nanguard.find_failures(fn, (jnp.array([2.0, 3.0]),), max_calls=100) == []
    assert "only if it is compiled" in caplog.text
