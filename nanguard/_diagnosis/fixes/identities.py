"""Rules that write the same function in a way that stays in range, or keeps its digits."""

from collections.abc import Iterable, Iterator

from nanguard._diagnosis.fixes import caveats, editing, terms
from nanguard._diagnosis.fixes.editing import Candidate
from nanguard._diagnosis.fixes.reading import Place
from nanguard._diagnosis.fixes.rule import Context, Form, Rule, is_positive_number, never

_HIGH, _HUGE = [150, -1, 2], [3e20, 4e20]
_SUMS = "axis=axis, keepdims=keep"
_SCALED = "largest = jax.lax.stop_gradient(jnp.max(jnp.abs(x), axis=axis, keepdims=True)); "
_SCALED += "scale = jnp.where(largest == 0, 1, largest); "
_BACK = f"jnp.max(scale, {_SUMS})"


STABLE_FUNCTION = Rule(
    name="stable-function",
    explanation="It is the same function, in a form that neither overflows nor cancels.",
    is_exact=True,
    fits=lambda fault: fault.lost_digits or fault.cause in ("masked_gradient", "pole"),
    is_advised=lambda fault: fault.lost_digits,
    looks_at=lambda fault: [*fault.downstream, *fault.upstream],
    forms=(
        Form(
            f"jnp.exp(x) / jnp.sum(jnp.exp(x), {_SUMS})",
            "jax.nn.softmax(x, axis=axis)",
            x=[150, 149],
        ),
        Form("1 / (1 + jnp.exp(-x))", "jax.nn.sigmoid(x)", under_grad=True, x=[-150, 1]),
        Form("jnp.exp(x) / (1 + jnp.exp(x))", "jax.nn.sigmoid(x)", x=_HIGH),
        Form(
            "a / (1 + jnp.exp(-x))", "a * jax.nn.sigmoid(x)", under_grad=True, a=[2, 3], x=[-150, 1]
        ),
        Form(
            "a / (1 + jnp.exp(x))", "a * jax.nn.sigmoid(-x)", under_grad=True, a=[2, 3], x=[150, 1]
        ),
        Form(
            "(jnp.exp(a) - jnp.exp(b)) / (jnp.exp(a) + jnp.exp(b))",
            "jnp.tanh((a - b) / 2)",
            a=[150, 1],
            b=[149, -1],
        ),
        Form("(jnp.exp(x) - 1) / (jnp.exp(x) + 1)", "jnp.tanh(x / 2)", x=_HIGH),
        Form("(1 - jnp.exp(x)) / (1 + jnp.exp(x))", "-jnp.tanh(x / 2)", x=_HIGH),
        Form("jnp.sinh(x) / jnp.cosh(x)", "jnp.tanh(x)", x=_HIGH),
        Form("jnp.cosh(x) / jnp.sinh(x)", "1 / jnp.tanh(x)", x=_HIGH),
        Form(
            "jnp.minimum(jnp.exp(x), top)",
            "jnp.exp(jnp.minimum(x, jnp.log(top)))",
            under_grad=True,
            x=_HIGH,
            top=5,
        ),
        Form(
            "jnp.clip(jnp.exp(x), low, top)",
            "jnp.maximum(jnp.exp(jnp.minimum(x, jnp.log(top))), low)",
            under_grad=True,
            x=_HIGH,
            low=0.5,
            top=9,
        ),
        Form("jnp.arctanh(jnp.tanh(x))", "x", x=[10, 1]),
        Form("special.logit(jax.nn.sigmoid(x))", "x", x=[20, 1]),
        Form("jnp.log(x + jnp.sqrt(x**2 + 1))", "jnp.arcsinh(x)", x=[-1e4, 1]),
        Form("jnp.sqrt(a**2 + b**2)", "jnp.hypot(a, b)", a=[3e20, 1], b=[4e20, 2]),
        Form(
            f"jnp.linalg.norm(x, {_SUMS})",
            f"{_SCALED}{_BACK} * jnp.linalg.norm(x / scale, {_SUMS})",
            x=_HUGE,
        ),
        Form(
            f"jnp.sqrt(jnp.sum(x**2, {_SUMS}))",
            f"{_SCALED}{_BACK} * jnp.linalg.norm(x / scale, {_SUMS})",
            x=_HUGE,
        ),
        Form(
            f"jnp.sqrt(jnp.mean(x**2, {_SUMS}))",
            f"{_SCALED}{_BACK} * jnp.sqrt(jnp.mean((x / scale)**2, {_SUMS}))",
            x=_HUGE,
        ),
        Form(
            "jnp.sqrt(a * b)",
            "jnp.sqrt(jnp.abs(a)) * jnp.sqrt(jnp.abs(b))",
            holds=lambda x: x["a"].seen is not None,
            a=[1e30, -2],
            b=[1e20, -3],
        ),
        # These cancel to 0, and fail further on.
        Form(
            f"jnp.mean(x**2, {_SUMS}) - jnp.mean(x, {_SUMS})**2",
            f"jnp.var(x, {_SUMS})",
            x=[1000.01, 1000.02, 1000.04],
            then="jnp.log",
        ),
        Form("1 - jnp.exp(x)", "-jnp.expm1(x)", x=[-1e-9, -1], then="1 / "),
        Form("jnp.exp(x) - 1", "jnp.expm1(x)", x=[1e-9, 1], then="1 / "),
        Form(
            "1 - a**k",
            "-jnp.expm1(k * jnp.log(a))",
            holds=lambda x: x["k"].head != "number",
            a=[0.5, 0.9],
            k=[1e-9, 2],
            then="1 / ",
        ),
        Form(
            "jnp.log(1 + x)",
            "jnp.log1p(x)",
            holds=lambda x: x["x"].head != "exp",
            x=[1e-9, 1],
            then="1 / ",
        ),
        Form("jnp.log(1 - x)", "jnp.log1p(-x)", x=[1e-9, 0.5], then="1 / "),
        Form("1 - jnp.cos(x)", "2 * jnp.sin(x / 2)**2", x=[1e-4, 1], then="1 / "),
        Form("1 - jax.nn.sigmoid(x)", "jax.nn.sigmoid(-x)", x=[20, 1], then="1 / "),
        Form(
            "1 - jnp.tanh(x)**2",
            "4 * jax.nn.sigmoid(2 * x) * jax.nn.sigmoid(-2 * x)",
            x=[10, 1],
            then="1 / ",
        ),
        Form("1 - special.erf(x)", "special.erfc(x)", x=[4.2, 1], then="1 / "),
        Form("1 + special.erf(x)", "special.erfc(-x)", x=[-4.2, 1], then="1 / "),
        Form("1 - special.ndtr(x)", "special.ndtr(-x)", x=[6, 1], then="1 / "),
        Form(
            "1 - stats.norm.cdf(x, loc=loc, scale=scale)",
            "stats.norm.sf(x, loc=loc, scale=scale)",
            x=[6, 1],
            then="1 / ",
        ),
        Form(
            "jnp.sqrt(b**2 + a) - b",
            "root = jnp.sqrt(b**2 + a); jnp.where(b > 0, a / (root + jnp.abs(b)), root - b)",
            a=[1, 1],
            b=[1e4, -1],
            then="1 / ",
        ),
    ),
)


def _shifts(context: Context) -> Iterator[Candidate]:
    """The axis is that of a later sum, whose call may be anything. So each is tried."""
    fault = context.fault
    quotients = [x for x in fault.downstream if x.name in ("div", "log")]
    undone_at = [place for op in quotients for place in context.stack(op)]
    for place in context.places(x for x in (*fault.origin, *fault.upstream) if x.name == "exp"):
        for bound in terms.matches("jnp.exp(x)", place.term):
            rank = getattr(bound["x"].seen, "ndim", 0)
            for axis in (-1, 0, -2, 1)[: min(rank, 4)] + (None,) * (rank > 1):
                shifted = f"jnp.exp(logits - jnp.max(logits, axis={axis}, keepdims=True))"
                candidate = editing.edited({place: terms.filled(shifted, logits=bound["x"])})
                caveat = caveats.of_changed_value(place, undone_at) or _epsilon_in(undone_at)
                yield candidate._replace(caveat=caveat)


def _epsilon_in(quotients: Iterable[Place]) -> str:
    formulas = ("a / (total + small)", "a / jnp.maximum(total, small)")
    bound = (x for place in quotients for f in formulas for x in terms.matches(f, place.term))
    if any(is_positive_number(x["small"]) for x in bound):
        return "The divisor's epsilon no longer matters where every exponent is very negative."
    return ""


SHIFTED_EXPONENT = Rule(
    name="shifted-exponent",
    explanation="The exponentials are normalised later, so the shift by their maximum cancels.",
    is_exact=True,
    fits=lambda fault: fault.cause == "overflow" or fault.how == "underflow",
    is_advised=never,
    forms=(
        Form(
            "(weights := jnp.exp(x)) @ v / weights.sum()",
            "(weights := jnp.exp(x - jnp.max(x, axis=-1, keepdims=True))) @ v / weights.sum()",
            x=[150, 149],
            v=[-1, 2],
        ),
    ),
    edits=_shifts,
    needs_proof=True,
)
