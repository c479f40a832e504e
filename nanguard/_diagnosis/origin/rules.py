"""Which operand elements feed each result element: one rule per kind of primitive.

A rule takes an operation, its operands with their tags, and its results. For each result it gives
the least tag among the elements that feed each of its elements, in any shape that broadcasts.
A primitive with no rule is left to `suspects`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard._arrays.predicates import is_discrete, is_inexact
from nanguard._compat import jaxprs, jits
from nanguard._diagnosis.origin import suspects, tags
from nanguard._diagnosis.origin.tags import CLEAN
from nanguard._execution import kernels
from nanguard._program.interpreter import Tagged
from nanguard._program.ir import Op

Rule = Callable[[Op, list[Tagged], list[Any]], Sequence[Any]]

_RULES: dict[str, Rule] = {}  # by family, or by the name of a primitive
_TAKE_NUMPY: set[Rule] = set()
_SCATTERS = "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max"


# The operands that only say which elements to take.
_CHOOSERS = {
    "select_n": slice(0, 1),
    "gather": slice(1, 2),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    **dict.fromkeys(_SCATTERS.split(), slice(1, 2)),
}


def inherited(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    with jaxprs.on_mesh_of(results[0]):
        return _rule_for(op)(op, operands, results)


def has_rule(op: Op) -> bool:
    return _rule_for(op) is not suspects.inherited


def takes_numpy(op: Op) -> bool:
    """Whether its rule, given numpy's arrays, works on them as they are, and compiles nothing."""
    return _rule_for(op) in _TAKE_NUMPY


def data_positions(op: Op) -> list[int]:
    """The operands that are no index and no predicate."""
    positions = range(len(op.inputs))
    return [i for i in positions if i not in positions[_CHOOSERS.get(op.name, slice(0))]]


def takes_tags(value: Any) -> bool:
    return is_inexact(value) or is_discrete(value)


def _rule_for(op: Op) -> Rule:
    return _RULES.get(op.record.family) or _RULES.get(op.name, suspects.inherited)


def full(x: Tagged) -> Any:
    if x.tag is not None:
        return x.tag
    if type(x.value) is np.ndarray and jits.is_top_level():
        return np.full(x.value.shape, CLEAN)
    with jaxprs.on_mesh_of(x.value):
        return jnp.full_like(x.value, CLEAN, tags.DTYPE)


def _rule(names: str, *, takes_numpy: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _TAKE_NUMPY.update([rule] * takes_numpy)
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _least(arrays: Sequence[Any]) -> Any:
    return functools.reduce(tags.minimum, [CLEAN, *(a for a in arrays if a is not None)])


def _reduce(tag: Any, axes: Any, keepdims: bool = False) -> Any:
    return None if tag is None else tag.min(axis=axes, initial=CLEAN, keepdims=keepdims)


def _place(tag: Any, dimensions: Sequence[int], result: Any) -> Any:
    """Broadcast `tag` to the result, whose `dimensions` are the tag's, in the tag's order."""
    tag = tag.transpose(np.argsort(dimensions))
    if tags.library_for(tag, result) is np:
        return np.expand_dims(tag, tuple({*range(result.ndim)} - {*dimensions}))
    sharding = jax.typeof(result).sharding
    explicit = sharding if any(sharding.spec) else None
    return lax.broadcast_in_dim(tag, result.shape, sorted(dimensions), out_sharding=explicit)


def _picked(tag: Any, chooser: Any, result: Any) -> Any:
    """The tag of what an index or a predicate picked, given that one's tag."""
    if chooser is None or chooser is CLEAN:
        return tag
    return tags.decided(tag, chooser) if is_inexact(result) else tags.minimum(tag, chooser)


def _deciding(x: Tagged) -> Any:
    return x.tag if x.tag is None or is_discrete(x.value) else tags.deciding(x.tag)


@_rule("arithmetic", takes_numpy=True)
def _elementwise(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    if op.name == "complex":  # of two bad parts, the real one is more often kept
        real, imaginary = map(full, operands)
        return [tags.where(real == CLEAN, imaginary, real)]
    if is_discrete(results[0]):
        return [_least([_deciding(x) for x in operands])]
    return [_least([x.tag for x in operands if is_inexact(x.value)])]


@_rule("ordering equality", takes_numpy=True)
def _compared(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    tag = _least([_deciding(x) for x in operands])
    is_sound = op.record.family == "equality" and is_inexact(operands[0].value)
    return [tag | tags.INF if is_sound else tag]


@_rule("logic", takes_numpy=True)
def _logical(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    tag = _least([x.tag for x in operands])
    if results[0].dtype != bool:
        return [tag]
    # `False & x` is False whatever decided x.
    settled = [(x.value == (op.name == "or")) & (full(x) == CLEAN) for x in operands]
    return [tags.where(settled[0] | settled[1], CLEAN, tag)]


@_rule("reduce_and reduce_or", takes_numpy=True)
def _logical_of_many(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    (x,), axes = operands, tuple(op.params["axes"])
    settled = ((x.value == (op.name == "reduce_or")) & (x.tag == CLEAN)).any(axes)
    return [tags.where(settled, CLEAN, _reduce(x.tag, axes))]


@_rule("argmax argmin")
def _position(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    (x,), (axis,) = operands, op.params["axes"]
    is_winner = lax.broadcasted_iota(results[0].dtype, x.value.shape, axis) == jnp.expand_dims(
        results[0], axis
    )
    return [_reduce(tags.where(is_winner, _deciding(x), CLEAN), axis)]


@_rule("bitcast_convert_type", takes_numpy=True)
def _reinterpreted(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    """The tag stays whole while the bits are an integer, as they may become a float again."""
    tag, extra = operands[0].tag, results[0].ndim - operands[0].value.ndim
    return [tag[..., None] if extra > 0 else _reduce(tag, -1) if extra < 0 else tag]


def _where_chosen(x: Tagged, result: Any) -> Any:
    if x.tag is None:
        return None
    return tags.where((x.value == result) | (x.value != x.value), x.tag, CLEAN)


@_rule("choice", takes_numpy=True)
def _chosen(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    chosen = [tag for x in operands if (tag := _where_chosen(x, results[0])) is not None]
    # An Inf that a library starts a max from is no origin if the user's own Inf is there too.
    read = _least([tags.where(tag == tags.INF | tags.UNREAD, CLEAN, tag) for tag in chosen])
    return [tags.where(read == CLEAN, _least(chosen), read)]


@_rule("reduce_max reduce_min", takes_numpy=True)
def _chosen_of_many(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    axes = tuple(op.params["axes"])
    return [
        _reduce(
            _where_chosen(operands[0], tags.library_for(results[0]).expand_dims(results[0], axes)),
            axes,
        )
    ]


@_rule("reduce_sum reduce_prod reduce_xor reduce", takes_numpy=True)
def _reduced(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    axes = tuple(op.params["dimensions" if op.name == "reduce" else "axes"])
    arrays, initial = operands[: len(results)], operands[len(results) :]
    reduced = [_reduce(x.tag, axes) for x in arrays] + [x.tag for x in initial]
    return [_least(reduced)] * len(results)


@_rule("cumsum cumprod cummax cummin cumlogsumexp")
def _accumulated(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    return [lax.cummin(operands[0].tag, op.params["axis"], op.params["reverse"])]


@_rule("copy", takes_numpy=True)
def _same(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    return [CLEAN if x.tag is None else x.tag for x in operands]


@_rule("move", takes_numpy=True)
def _moved(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    data = data_positions(op)
    moved = [full(x) if i in data else x.value for i, x in enumerate(operands)]
    return kernels.run(op, list(map(_as_array, moved))) if jits.is_top_level() else op.apply(moved)


def _as_array(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, np.generic) else x


@_rule("select_n", takes_numpy=True)
def _selected(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    return [_picked(_moved(op, operands, results)[0], operands[0].tag, results[0])]


@_rule("dynamic_slice", takes_numpy=True)
def _sliced(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    starts = _least([x.tag for x in operands[1:]])
    return [_picked(_moved(op, operands, results)[0], starts, results[0])]


@_rule("dynamic_update_slice", takes_numpy=True)
def _updated(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    target, update, *starts = operands
    tag = _picked(full(update), _least([x.tag for x in starts]), results[0])
    return _moved(op, [target, Tagged(update.value, tag), *starts], results)


@_rule("gather")
def _gathered(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    table, indices = operands
    # Filling with NaN for a bad index is a birth; an Inf that the caller chose is a constant.
    written = is_inexact(table.value) and np.isinf(op.params["fill_value"] or 0)
    fill = tags.INF | tags.WRITTEN | tags.UNREAD if written else CLEAN
    (tag,) = jaxprs.bind(op.eqn, [full(table), indices.value], fill_value=fill)
    if indices.tag is None:
        return [tag]
    return [
        _picked(tag, _place(_reduce(indices.tag, -1), index_axes(op, tag.ndim), tag), results[0])
    ]


def index_axes(gather: Op, rank: int) -> list[int]:
    """The axes of a gather's result that run over its indices."""
    offsets = gather.params["dimension_numbers"].offset_dims
    return [axis for axis in range(rank) if axis not in offsets]


@_rule(_SCATTERS)
def _scattered(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    target, indices, updates = operands
    scatter = lax.scatter if op.name == "scatter" else lax.scatter_min
    numbers, mode = op.params["dimension_numbers"], op.params["mode"]
    tag = full(updates)
    if indices.tag is not None:
        axes = [axis for axis in range(tag.ndim) if axis not in numbers.update_window_dims]
        tag = _picked(tag, _place(_reduce(indices.tag, -1), axes, tag), results[0])
    if op.name not in ("scatter-min", "scatter-max"):
        return [scatter(full(target), indices.value, tag, numbers, mode=mode)]
    # Where an update won, the Inf that the target held is gone.
    kept = _least([full(Tagged(results[0])), _where_chosen(target, results[0])])
    return [scatter(kept, indices.value, tag, numbers, mode=mode)]


@_rule("sort")
def _sorted(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    keys = [x.value for x in operands[: op.params["num_keys"]]]
    moved = op.apply(keys + [full(x) for x in operands])[len(keys) :]
    order = tags.deciding(moved[0])
    return [
        tags.minimum(t, order) if is_discrete(x) else t for t, x in zip(moved, results, strict=True)
    ]


@_rule("top_k approx_top_k")
def _top(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    axis = op.params.get("axis", op.params.get("reduction_dimension", -1))
    tag = jnp.take_along_axis(operands[0].tag, results[1], axis)
    return [tag, tags.deciding(tag)]


@_rule("dot_general", takes_numpy=True)
def _contracted(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    contracting, batch = op.params["dimension_numbers"]
    sides, next_free = [], len(batch[0])
    for x, summed, shared in zip(operands, contracting, batch, strict=True):
        kept = [axis for axis in range(x.value.ndim) if axis not in summed]
        free = [axis for axis in kept if axis not in shared]
        place = [list(shared).index(a) if a in shared else next_free + free.index(a) for a in kept]
        next_free += len(free)
        if x.tag is not None:
            sides.append(_place(_reduce(x.tag, tuple(summed)), place, results[0]))
    return [_least(sides)]


@_rule("ragged_dot_general")
def _contracted_by_group(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    """Rows never mix. Whether the groups' weights do depends on the backend, so that is tried."""
    rows, weights, _ = operands
    numbers = op.params["ragged_dot_dimension_numbers"]
    is_plain = rows.value.ndim == 2 and numbers.dot_dimension_numbers[0][0] in ([1], (1,))
    if not is_plain or weights.tag is not None or tuple(numbers.lhs_ragged_dimensions) != (0,):
        return suspects.inherited(op, operands, results)
    return [_place(_reduce(full(rows), 1), [0], results[0])]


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
    return [tags.minimum(from_image, from_kernel).transpose(np.argsort(result_axes))]


_WINDOW = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")


def _least_in_windows(op: Op, tag: Any) -> Any:
    return lax.reduce_window(tag, CLEAN, lax.min, *(op.params[name] for name in _WINDOW))


@_rule("reduce_window_sum select_and_gather_add")
def _windowed(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    return [_least_in_windows(op, full(operands[0]))]


@_rule("reduce_window_max reduce_window_min")
def _chosen_in_window(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    """A max drops -inf, unless the window holds nothing else; a min drops +inf."""
    (x,), loser = operands, -np.inf if op.name == "reduce_window_max" else np.inf
    winners = _least_in_windows(op, tags.where(x.value == loser, CLEAN, x.tag))
    return [tags.where(results[0] == loser, _least_in_windows(op, x.tag), winners)]


@_rule("select_and_scatter_add")
def _unpooled(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    """Each element is fed by the windows that cover it."""
    sizes, strides, padding = (op.params[name] for name in _WINDOW[:3])
    tag, edges = full(operands[0]), []
    for axis, (size, stride, (low, _)) in enumerate(zip(sizes, strides, padding, strict=True)):
        span = (tag.shape[axis] - 1) * stride + 1
        edges.append((size - 1 - low, results[0].shape[axis] + low - span, stride - 1))
    spread = lax.pad(tag, CLEAN, edges)
    return [lax.reduce_window(spread, CLEAN, lax.min, sizes, (1,) * len(sizes), "VALID")]


@_rule(
    "fft cholesky eig eigh geqp3 geqrf hessenberg householder_product lu qr schur svd tridiagonal",
    takes_numpy=True,
)
def _by_matrix(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    rank = len(op.params["fft_lengths"]) if op.name == "fft" else 2
    batch = range(operands[0].value.ndim - rank)
    least = _least([_reduce(full(x), tuple(range(len(batch), x.value.ndim))) for x in operands])
    return [_place(least, batch, result) if is_inexact(result) else CLEAN for result in results]


@_rule("triangular_solve", takes_numpy=True)
def _solved(op: Op, operands: list[Tagged], results: list[Any]) -> Sequence[Any]:
    """It reads one triangle of the matrix, and solves for each right-hand side apart."""
    matrix, sides = map(full, operands)
    triangle = np.tril if op.params["lower"] else np.triu
    unit = (-1 if op.params["lower"] else 1) * op.params["unit_diagonal"]
    read = tags.where(triangle(np.ones(matrix.shape[-2:], bool), unit), matrix, CLEAN)
    along = -2 if op.params["left_side"] else -1
    return [tags.minimum(_reduce(read, (-2, -1), True), _reduce(sides, along, True))]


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
