"""Runs `find_failures` over other people's functions: their values and their gradients.

Run with `python -m examples.sweep`, or name some, as in `python -m examples.sweep 'jaxlie.*'`.
"""

import fnmatch
import inspect
import sys

import jax
import jax.numpy as jnp
import jaxlie
import numpy as np
import optax
from jax.scipy import stats

import nanguard

random = np.random.default_rng(0)
X, Y, Z = jnp.float32(random.normal(size=(3, 4, 5)))
CLASSES = jnp.array([0, 4, 0, 4])
P, Q = jax.nn.softmax(X), jax.nn.softmax(Y)
BITS = jnp.float32(Y > 0)
POSITIVE, UNIT = jnp.array([0.7, 1.5, 2.4]), jnp.array([0.2, 0.5, 0.7])
COUNTS = jnp.array([1, 2, 5])

LOSSES = {
    "binary_dice_loss sigmoid_binary_cross_entropy sigmoid_focal_loss sparsemax_loss": (X, BITS),
    "ranking_softmax_loss": (X, BITS),
    "hinge_loss perceptron_loss": (X, jnp.int32(2 * BITS - 1)),
    "cosine_distance cosine_similarity huber_loss l2_loss log_cosh squared_error": (X, Y),
    "generalized_kl_divergence kl_divergence": (jnp.log(P), Q),
    "dice_loss poly_loss_cross_entropy safe_softmax_cross_entropy softmax_cross_entropy": (X, Q),
    "multiclass_hinge_loss multiclass_perceptron_loss multiclass_sparsemax_loss": (X, CLASSES),
    "ntxent softmax_cross_entropy_with_integer_labels": (X, CLASSES),
    "triplet_margin_loss": (X, Y, Z),
}
ACTIVATIONS = {
    """celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax logmeanexp
    logsumexp mish relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus squareplus
    standardize""": (X,),
    "log1mexp": (POSITIVE,),
    "dot_product_attention": (X[:, None], Y[:, None], Z[:, None]),
}
DISTRIBUTIONS = {
    "cauchy gumbel_l gumbel_r laplace logistic norm": (X[0], Y[0], 1.5),
    "chi2 gamma gennorm t vonmises": (POSITIVE, 2.5),
    "expon": (POSITIVE,),
    "beta": (UNIT, 2.5, 1.5),
    "truncnorm": (UNIT, -1.0, 2.0),
    "wrapcauchy": (POSITIVE, 0.4),
    "dirichlet": (P[0], 2 + P[1]),
    "multivariate_normal": (X[0, :2], Y[0, :2], jnp.array([[2.0, 0.3], [0.3, 1.0]])),
    "bernoulli": (jnp.array([0, 1, 1]), UNIT),
    "geom": (COUNTS, UNIT),
    "poisson": (COUNTS, POSITIVE),
    "binom nbinom": (COUNTS, 8, UNIT),
}
QUATERNION = X[0, :4] / jnp.linalg.norm(X[0, :4])
SO3, SE3 = jaxlie.SO3, jaxlie.SE3
GEOMETRY = {
    "SO2.normalize": (lambda z: jaxlie.SO2(z).normalize().as_radians(), X[0, :2]),
    "SE2.exp": (lambda twist: jaxlie.SE2.exp(twist).as_matrix(), X[0, :3]),
    "SE2.log": (lambda twist: jaxlie.SE2.exp(twist).log(), X[0, :3]),
    "SO3.exp": (lambda omega: SO3.exp(omega).wxyz, X[0, :3]),
    "SO3.log": (lambda wxyz: SO3(wxyz).log(), QUATERNION),
    "SO3.normalize": (lambda wxyz: SO3(wxyz).normalize().wxyz, X[0, :4]),
    "SO3.from_matrix": (lambda wxyz: SO3.from_matrix(SO3(wxyz).as_matrix()).wxyz, QUATERNION),
    "SO3.as_rpy_radians": (lambda wxyz: jnp.stack(SO3(wxyz).as_rpy_radians()), QUATERNION),
    "SE3.exp": (lambda twist: SE3.exp(twist).as_matrix(), X[:2, :3].ravel()),
    "SE3.log": (lambda twist: SE3.exp(twist).log(), X[:2, :3].ravel()),
}


def functions():
    """Each function's name, itself, its example, and whether it may give -inf."""
    for prefix, module, table in (("optax", optax.losses, LOSSES), ("nn", jax.nn, ACTIVATIONS)):
        for names, example in table.items():
            yield from (
                (f"{prefix}.{x}", getattr(module, x), example, False) for x in names.split()
            )
    for names, example in DISTRIBUTIONS.items():
        for name in names.split():
            module = getattr(stats, name)
            yield f"stats.{name}", getattr(module, "logpdf", None) or module.logpmf, example, True
    yield from ((f"jaxlie.{name}", fn, (x,), False) for name, (fn, x) in GEOMETRY.items())


def with_gradient(fn, example):
    """The gradient is by the first float argument, and counts only where the value is finite."""
    first = next(i for i, x in enumerate(example) if jnp.result_type(x).kind == "f")

    def step(*args):
        gradient = jax.grad(lambda *args: fn(*args).sum(), first)(*args)
        value = fn(*args)
        return {"value": value, "gradient": jnp.where(jnp.isfinite(value).all(), gradient, 0)}

    step.__signature__ = inspect.signature(
        fn
    )  # so that a change names the function's own arguments
    return jax.jit(step)


def main(patterns):
    count = failing = 0
    for name, fn, example, is_log_density in functions():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            step = nanguard.watch(with_gradient(fn, example), allow_inf=["value"] * is_log_density)
            witnesses = nanguard.find_failures(step, example)
            count, failing = count + 1, failing + bool(witnesses)
            for witness in witnesses:
                bad, origin = witness.report.arrays[0].path, witness.report.origin
                where = f"{origin.primitive}, {witness.report.cause}" if origin else "not found"
                print(f"{name}: {bad} fails if {witness.change} ({where})", flush=True)
    print(f"{failing} of {count} functions fail")


if __name__ == "__main__":
    main(sys.argv[1:] or ["*"])
