"""The nearest rotation to a matrix is U @ Vt. It is smooth, but the derivative of the SVD divides
by gaps between singular values, which are all equal for a rotation."""

import jax
import jax.numpy as jnp

SOURCE = "https://github.com/jax-ml/jax/issues/8732"
EXPECT = {"phase": "backward"}
CAUSES = ["singular_derivative"]


def misalignment(matrix, wanted):
    u, _, vt = jnp.linalg.svd(matrix, full_matrices=False)  # culprit
    return jnp.sum((u @ vt - wanted) ** 2)


def step(matrix, wanted):
    return jax.value_and_grad(misalignment)(matrix, wanted)


def good():
    return jnp.diag(jnp.array([1.0, 2.0, 3.0])), jnp.roll(jnp.eye(3), 1, 0)


def bad():
    return jnp.eye(3), good()[1]
