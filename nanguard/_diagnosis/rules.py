"""Which operand elements feed each result element: one rule per kind of primitive.

A rule takes an operation, its operands with their tags, and its results. For each result it gives
the least tag among the elements that feed each of its elements, in any shape that broadcasts.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays.predicates import is_inexact
from nanguard._compat import jaxprs
from nanguard._diagnosis import tags
from nanguard._diagnosis.tags import CLEAN
from nanguard._program.interpreter import Tagged
from nanguard._program.ir import Op

Rule = Callable[[Op, list[Tagged], list[Any]], Sequence[Any]]

_RULES: dict[str, Rule] = {}


def inherited(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    return _RULES.get(op.name, _everything)(op, operands, results)


def is_elementwise(name: str) -> bool:
    return _RULES.get(name) in (_elementwise, _chosen)


def blends_elementwise(name: str) -> bool:
    """Whether each result element is fed by all the operands at its own position."""
    return _RULES.get(name) is _elementwise


def only_moves_data(name: str) -> bool:
    """Whether the primitive's results hold only copies of its operands' elements."""
    return _RULES.get(name) in (_moved, _same)


def full(x: Tagged) -> Any:
    return jnp.full_like(x.value, CLEAN, tags.DTYPE) if x.tag is None else x.tag


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _least(arrays: Sequence[Any]) -> Any:
    return functools.reduce(jnp.minimum, [CLEAN, *(a for a in arrays if a is not None)])


def _reduce(tag: Any, axes: Any, keepdims: bool = False) -> Any:
    return None if tag is None else tag.min(axis=axes, initial=CLEAN, keepdims=keepdims)


def _place(tag: Any, dimensions: Sequence[int], result: Any) -> Any:
    """Broadcast `tag` to the result, whose `dimensions` are the tag's, in the tag's order."""
    tag = tag.transpose(np.argsort(dimensions))
    sharding = jax.typeof(result).sharding
    explicit = sharding if any(sharding.spec) else None
    return lax.broadcast_in_dim(tag, result.shape, sorted(dimensions), out_sharding=explicit)


def _everything(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    return [_least([_reduce(x.tag, None) for x in operands])] * len(results)


@_rule("""
    abs acos acosh acospi add add_any asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil complex conj convert_element_type cos cosh cospi digamma div erf erf_inv
    erfc exp exp2 exp2m1 expm1 floor fma fmuladd igamma igamma_grad_a igammac imag integer_pow
    lgamma log log1p log2 log2p1 logistic mul neg nextafter one_minus_square polygamma polynomial
    pow random_gamma_grad real reciprocal reduce_precision regularized_incomplete_beta rem round
    rsqrt sign sin sinh sinpi sqrt square sub tan tanh tanpi zeta
""")
def _elementwise(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    return [_least([x.tag for x in operands])]


def _where_chosen(x: Tagged, result: Any) -> Any:
    if x.tag is None:
        return None
    return jnp.where((x.value == result) | jnp.isnan(x.value), x.tag, CLEAN)


@_rule("max min clamp")
def _chosen(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    return [_least([_where_chosen(x, results[0]) for x in operands])]


@_rule("reduce_max reduce_min")
def _chosen_of_many(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    axes = tuple(op.params["axes"])
    return [_reduce(_where_chosen(operands[0], jnp.expand_dims(results[0], axes)), axes)]


@_rule("reduce_sum reduce_prod reduce")
def _reduced(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    axes = tuple(op.params["dimensions" if op.name == "reduce" else "axes"])
    arrays, initial = operands[: len(results)], operands[len(results) :]
    reduced = [_reduce(x.tag, axes) for x in arrays] + [x.tag for x in initial]
    return [_least(reduced)] * len(results)


@_rule("cumsum cumprod cummax cummin cumlogsumexp")
def _accumulated(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    return [lax.cummin(operands[0].tag, op.params["axis"], op.params["reverse"])]


@_rule("""
    copy name stage stop_gradient optimization_barrier pvary device_put xla_metadata_value
    pallas_call
""")  # an opened kernel's call only hands over its results
def _same(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    return [full(x) if is_inexact(x.value) else CLEAN for x in operands]


@_rule("""
    broadcast_in_dim concatenate dynamic_slice dynamic_update_slice pad reshape rev select_n slice
    split squeeze stack tile transpose unstack sharding_constraint reshard all_gather
    all_gather_invariant all_to_all ppermute pbroadcast
""")
def _moved(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    return op.apply([full(x) if is_inexact(x.value) else x.value for x in operands])


@_rule("gather")
def _gathered(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    # Filling with NaN for a bad index is a birth; an Inf that the caller chose is a constant.
    written = np.isinf(op.params["fill_value"] or 0)
    fill = tags.INF | tags.WRITTEN | tags.UNREAD if written else CLEAN
    return jaxprs.bind(op.eqn, [full(operands[0]), operands[1].value], fill_value=fill)


@_rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scattered(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    target, indices, updates = operands
    scatter = lax.scatter if op.name == "scatter" else lax.scatter_min
    numbers, mode = op.params["dimension_numbers"], op.params["mode"]
    return [scatter(full(target), indices.value, full(updates), numbers, mode=mode)]


@_rule("sort")
def _sorted(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    keys = [x.value for x in operands[: op.params["num_keys"]]]
    return op.apply(keys + [full(x) for x in operands])[len(keys) :]


@_rule("top_k approx_top_k")
def _top(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    axis = op.params.get("axis", op.params.get("reduction_dimension", -1))
    return [jnp.take_along_axis(operands[0].tag, results[1], axis), CLEAN]


@_rule("dot_general")
def _contracted(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    contracting, batch = op.params["dimension_numbers"]
    sides, next_free = [], len(batch[0])
    for x, summed, shared in zip(operands, contracting, batch, strict=True):
        kept = [axis for axis in range(jnp.ndim(x.value)) if axis not in summed]
        free = [axis for axis in kept if axis not in shared]
        place = [list(shared).index(a) if a in shared else next_free + free.index(a) for a in kept]
        next_free += len(free)
        if x.tag is not None:
            sides.append(_place(_reduce(x.tag, tuple(summed)), place, results[0]))
    return [_least(sides)]


@_rule("conv_general_dilated")
def _convolved(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    params = op.params
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    image = full(operands[0]).transpose(image_axes)  # batch, feature, space
    kernel = full(operands[1]).transpose(kernel_axes)  # result feature, feature, space
    batches, groups = params["batch_group_count"], params["feature_group_count"]
    space, features = image.shape[2:], kernel.shape[0]
    grouped = _reduce(image.reshape(batches, -1, groups, image.shape[1] // groups, *space), 3)
    grouped = jnp.moveaxis(grouped, 0, 1).reshape(-1, batches * groups, *space)
    windows = lax.reduce_window(
        grouped,
        CLEAN,
        lax.min,
        (1, 1, *kernel.shape[2:]),
        (1, 1, *params["window_strides"]),
        ((0, 0), (0, 0), *params["padding"]),
        (1, 1, *params["lhs_dilation"]),
        (1, 1, *params["rhs_dilation"]),
    )
    from_image = jnp.repeat(windows, features // (batches * groups), axis=1)
    from_kernel = _reduce(kernel.reshape(features, -1), 1).reshape(1, -1, *[1] * len(space))
    return [jnp.minimum(from_image, from_kernel).transpose(np.argsort(result_axes))]


@_rule("reduce_window_sum reduce_window_max reduce_window_min")
def _windowed(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    names = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    return [lax.reduce_window(operands[0].tag, CLEAN, lax.min, *(op.params[n] for n in names))]


@_rule("select_and_scatter_add")
def _unpooled(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    sizes = zip(op.params["window_dimensions"], op.params["window_strides"], strict=True)
    pooled = tuple(axis for axis, size in enumerate(sizes) if size != (1, 1))
    return [_reduce(full(operands[0]), pooled, keepdims=True)]


@_rule("""
    fft cholesky eig eigh geqp3 geqrf hessenberg householder_product lu qr schur svd
    triangular_solve tridiagonal
""")
def _by_matrix(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    rank = len(op.params["fft_lengths"]) if op.name == "fft" else 2
    batch = range(operands[0].value.ndim - rank)
    if op.name == "triangular_solve":  # it reads only one triangle
        triangle = np.tril if op.params["lower"] else np.triu
        unit = (-1 if op.params["lower"] else 1) * op.params["unit_diagonal"]
        read = triangle(np.ones(operands[0].value.shape[-2:], bool), unit)
        operands = [
            operands[0]._replace(tag=jnp.where(read, full(operands[0]), CLEAN)),
            operands[1],
        ]
    least = _least([_reduce(full(x), tuple(range(len(batch), x.value.ndim))) for x in operands])
    return [_place(least, batch, result) for result in results]


@_rule("psum psum_invariant pmax pmin")
def _across_devices(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    groups = op.params.get("axis_index_groups")
    return [lax.pmin(full(x), op.params["axes"], axis_index_groups=groups) for x in operands]


@_rule("reduce_scatter")
def _reduce_scattered(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    name, axis = op.params["axis_name"], op.params["scatter_dimension"]
    size = op.params["axis_size"]
    least = lax.pmin(operands[0].tag, name, axis_index_groups=op.params["axis_index_groups"])
    length = least.shape[axis] // size
    own = lax.dynamic_slice_in_dim(least, lax.axis_index(name) % size * length, length, axis)
    return [own.reshape(results[0].shape)]


def flat_indices(shape: Sequence[int]) -> Any:
    """Each element's flat index, built without a reshape, which could gather a sharded array."""
    strides = [math.prod(shape[axis + 1 :]) % 2**32 for axis in range(len(shape))]
    terms = [
        lax.broadcasted_iota(tags.DTYPE, shape, axis) * tags.DTYPE(stride)
        for axis, stride in enumerate(strides)
    ]
    return sum(terms, jnp.zeros((), tags.DTYPE))
