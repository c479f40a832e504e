"""What is known of each of JAX's primitives as a function: one record for each."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

Family = Literal[
    "arithmetic",  # each result element is computed from the operands at its own position
    "ordering",  # a comparison that has no right answer for NaN
    "equality",  # one that has
    "logic",
    "choice",  # elementwise too, and the result is one of the operands
    "copy",
    "move",  # the same elements, in other places
    "pick",  # the same, and an index or a predicate says which
    "contraction",
    "other",
]


def _never(*operands: Any) -> bool:
    return False


@dataclasses.dataclass(frozen=True)
class Record:
    """A primitive's mathematics. The tests take the real operands of one element.

    Attributes:
        has_pole_at: Whether it is infinite there, or 0 / 0.
        is_undefined_at: Whether that is outside its domain.
        pole_operand: The operand whose value makes the pole.
        steep_at: Where its derivative is unbounded, in words; None if nowhere.
        is_finite_where_steep: False if its value is infinite there too.
        is_derivative_term: Whether such a derivative can fail in this primitive.
        overflows: Whether finite operands, away from a pole, can give too large a result.
        grows_fast: Whether ordinary operands can, even in float32.
        underflows: Whether operands that are not 0 give 0 only by underflow.
        limits: The values that it nears and never takes, until rounding makes it.
        wraps: Whether integers can wrap in it by accident.
        mixes_bits: Whether it is typical of hashing, where wraps are meant.
        chooses: Whether each result element is one of the operands' elements.
        is_extremum: Whether it is a max or min of many, which is infinite for none.
    """

    family: Family = "other"
    has_pole_at: Callable[..., Any] = _never
    is_undefined_at: Callable[..., Any] = _never
    pole_operand: int = 0
    steep_at: str | None = None
    is_finite_where_steep: bool = True
    is_derivative_term: bool = False
    overflows: bool = False
    grows_fast: bool = False
    underflows: bool = False
    limits: tuple[float, ...] = ()
    wraps: bool = False
    mixes_bits: bool = False
    chooses: bool = False
    is_extremum: bool = False

    @property
    def is_elementwise(self) -> bool:
        return self.family in ("arithmetic", "ordering", "equality", "logic", "choice")

    @property
    def compares(self) -> bool:
        return self.family in ("ordering", "equality")

    @property
    def only_moves_data(self) -> bool:
        return self.family in ("copy", "move", "pick")

    @property
    def has_edge(self) -> bool:
        """Whether a last bit of an operand can decide between a number and NaN or Inf."""
        return self.has_pole_at is not _never or self.is_undefined_at is not _never


RECORDS: dict[str, Record] = {}
UNKNOWN = Record()


def _add(names: str, family: Family = "arithmetic", **facts: Any) -> None:
    for name in names.split():
        assert name not in RECORDS, name
        RECORDS[name] = Record(family, **facts)


def _is_zero(x: float, *_: float) -> bool:
    return x == 0


def _is_negative(x: float) -> bool:
    return x < 0


def _is_pole_of_gamma(*operands: float) -> bool:
    return operands[-1] <= 0 and operands[-1] == round(operands[-1])


_INFINITE_AT_ZERO: Any = {"has_pole_at": _is_zero, "steep_at": "0", "is_finite_where_steep": False}
_FROM_MINUS_ONE: Any = {"has_pole_at": lambda x: x == -1, "is_undefined_at": lambda x: x < -1}
_WITHIN_ONE: Any = {"is_undefined_at": lambda x: abs(x) > 1}
_INSIDE_ONE: Any = {**_WITHIN_ONE, "has_pole_at": lambda x: abs(x) == 1}
_BY_DIVISOR: Any = {"has_pole_at": lambda x, y: y == 0, "pole_operand": 1}
_PRODUCT: Any = {"overflows": True, "underflows": True}

_add("add sub", overflows=True, wraps=True)
_add("neg", wraps=True)
_add("abs", overflows=True, wraps=True, steep_at="0")  # steep only for complex numbers
_add("mul square convert_element_type", **_PRODUCT, wraps=True)
_add("div", **_INFINITE_AT_ZERO | _BY_DIVISOR, **_PRODUCT, is_derivative_term=True)
_add("rem", **_BY_DIVISOR, mixes_bits=True)
_add("reciprocal", has_pole_at=_is_zero, overflows=True, is_derivative_term=True)
_add("integer_pow", **_INFINITE_AT_ZERO, **_PRODUCT, is_derivative_term=True, wraps=True)
_add(
    "pow",
    has_pole_at=_is_zero,
    is_undefined_at=lambda x, y: x < 0 and y != round(y),
    steep_at="0",
    is_derivative_term=True,
    grows_fast=True,
    **_PRODUCT,
)
_add("sqrt", is_undefined_at=_is_negative, steep_at="0", is_derivative_term=True)
_add("cbrt", steep_at="0")
_add("rsqrt log", **_INFINITE_AT_ZERO, is_undefined_at=_is_negative, is_derivative_term=True)
_add("log2", **_INFINITE_AT_ZERO, is_undefined_at=_is_negative)
_add("log1p", **_FROM_MINUS_ONE, steep_at="-1", is_finite_where_steep=False)
_add("log2p1", **_FROM_MINUS_ONE)
_add("exp", **_PRODUCT, grows_fast=True, limits=(0, 1), is_derivative_term=True)
_add("exp2", **_PRODUCT, grows_fast=True)
_add("logistic", underflows=True, limits=(0, 1))
_add("erfc", underflows=True, limits=(0, 2))
_add("tanh erf cos", limits=(-1, 1))
_add("acos asin", **_WITHIN_ONE, steep_at="1 and -1")
_add("acospi asinpi", **_WITHIN_ONE)
_add("acosh", is_undefined_at=lambda x: x < 1, steep_at="1")
_add("atanh", **_INSIDE_ONE, steep_at="1 and -1", is_finite_where_steep=False)
_add("atanpi atan2pi")
_add("erf_inv", **_INSIDE_ONE, steep_at="1 and -1")
_add("atan2", steep_at="(0, 0)")
_add("lgamma", **_INFINITE_AT_ZERO | {"has_pole_at": _is_pole_of_gamma}, overflows=True)
_add("digamma", has_pole_at=_is_pole_of_gamma, is_derivative_term=True)
_add("polygamma zeta", has_pole_at=_is_pole_of_gamma, pole_operand=1)
_add("igamma igammac", is_undefined_at=lambda a, x: a <= 0 or x < 0)
_add(
    "regularized_incomplete_beta",
    is_undefined_at=lambda a, b, x: min(a, b) <= 0 or not 0 <= x <= 1,
)
_add("add_any fma fmuladd one_minus_square reduce_precision", overflows=True)
_add("cosh exp2m1 expm1 sinh", overflows=True, grows_fast=True)
_add("xor shift_left shift_right_logical", mixes_bits=True)
_add("""
    asinh atan bessel_i0e bessel_i1e ceil clz complex conj cospi floor igamma_grad_a imag nextafter
    not polynomial population_count random_gamma_grad real round shift_right_arithmetic sign sin
    sinpi tan tanpi
""")

_add("lt le gt ge lt_to le_to", "ordering")
_add("eq ne eq_to is_finite", "equality")
_add("and or", "logic", mixes_bits=True)
_add("max min", "choice", chooses=True)
_add("clamp", "choice")
_add(
    """copy name stage stop_gradient optimization_barrier pvary device_put xla_metadata_value
    layout_constraint with_memory_space_constraint""",
    "copy",
    chooses=True,
)
_add(
    """broadcast_in_dim concatenate pad reshape rev slice split squeeze stack tile transpose unstack
    sharding_constraint reshard all_gather all_gather_invariant all_to_all ppermute pbroadcast""",
    "move",
    chooses=True,
)
_add("select_n dynamic_slice dynamic_update_slice", "pick", chooses=True)
_add("dot_general", "contraction", overflows=True, wraps=True)
_add("conv_general_dilated", "contraction", overflows=True)

_add("gather scatter sort top_k", "other", chooses=True)
_add("reduce_max reduce_min", "other", chooses=True, is_extremum=True)
_add("scatter-max scatter-min reduce_window_max reduce_window_min", "other", is_extremum=True)
_add("reduce_sum cumsum", "other", overflows=True, wraps=True)
_add("reduce_prod cumprod", "other", **_PRODUCT, grows_fast=True, wraps=True)
_add("scatter-mul", "other", **_PRODUCT)
_add(
    """fft psum psum_invariant ragged_dot_general reduce_scatter reduce_window_sum scatter-add
    scatter-sub""",
    "other",
    overflows=True,
)
_add("triangular_solve", "other", overflows=True, is_derivative_term=True)
_add("cholesky qr", "other", steep_at="a singular matrix")
_add("eig eigh svd", "other", steep_at="a repeated value")
