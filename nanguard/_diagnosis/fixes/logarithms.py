"""Takes logs symbolically, so that a value that overflows or underflows is never formed."""

import ast
import dataclasses
import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from nanguard._diagnosis.fixes import editing, terms
from nanguard._diagnosis.fixes.editing import Candidate
from nanguard._diagnosis.fixes.reading import Place
from nanguard._diagnosis.fixes.rule import Context, Form, Rule, is_positive_number, ndim
from nanguard._diagnosis.fixes.terms import Term

_LOW, _HIGH, _PAIR = [-150, -1, 2], [150, -1, 2], [[-150, -151], [1, 2]]
_SATURATED = [20, -1, 2]
_FOLDED = "flip = a + b > 0; high = special.log_ndtr(jnp.where(flip, -a, b)); "
_FOLDED += "high + jnp.log(-jnp.expm1(special.log_ndtr(jnp.where(flip, -b, a)) - high))"
_NORMAL = "x, loc=loc, scale=scale"

# Each gives a log without forming its argument.
DIRECT = (
    Form("jnp.log(jnp.exp(x))", "x", x=_LOW),
    Form(
        "jnp.log(jax.nn.softmax(x, axis=axis, where=mask))",
        "jax.nn.log_softmax(x, axis=axis, where=mask)",
        x=_LOW,
    ),
    Form("jnp.log(jax.nn.sigmoid(x))", "jax.nn.log_sigmoid(x)", x=_LOW),
    Form("jnp.log(1 - jax.nn.sigmoid(x))", "jax.nn.log_sigmoid(-x)", x=_SATURATED),
    Form("jnp.log(1 / (1 + jnp.exp(-x)))", "jax.nn.log_sigmoid(x)", x=_LOW),
    Form("jnp.log(1 - 1 / (1 + jnp.exp(-x)))", "jax.nn.log_sigmoid(-x)", x=_SATURATED),
    Form("jnp.log(1 - 1 / (1 + jnp.exp(x)))", "jax.nn.log_sigmoid(x)", x=[-20, -1, 2]),
    Form(
        "jnp.log(jax.nn.sigmoid(b) - jax.nn.sigmoid(a))",
        "jax.nn.log_sigmoid(b) + jax.nn.log_sigmoid(-a) + jnp.log(-jnp.expm1(a - b))",
        a=[20, -1],
        b=[21, 2],
    ),
    Form("jnp.log(1 + jnp.exp(x))", "jax.nn.softplus(x)", x=_HIGH),
    Form("jnp.log(1 - jnp.exp(x))", "jnp.log(-jnp.expm1(x))", x=[-1e-9, -1]),
    Form("jnp.log(jnp.exp(x) - 1)", "x + jnp.log(-jnp.expm1(-x))", x=[150, 1e-9, 1]),
    Form("jnp.log(jnp.expm1(x))", "x + jnp.log(-jnp.expm1(-x))", x=[150, 1]),
    Form(
        "jnp.log(jax.nn.softplus(x))",
        "jnp.where(x < -37, x, jnp.log(jax.nn.softplus(jnp.where(x < -37, 0, x))))",
        x=_LOW,
    ),
    Form(
        "jnp.log(1 - jnp.tanh(x)**2)", "2 * (jnp.log(2) - x - jax.nn.softplus(-2 * x))", x=[10, -1]
    ),
    Form("jnp.log(1 + jnp.tanh(x))", "jnp.log(2) + jax.nn.log_sigmoid(2 * x)", x=[-10, 1]),
    Form("jnp.log(1 - jnp.tanh(x))", "jnp.log(2) + jax.nn.log_sigmoid(-2 * x)", x=[10, 1]),
    Form("jnp.log(1 - jnp.cos(x))", "jnp.log(2 * jnp.sin(x / 2)**2)", x=[1e-4, 1]),
    Form("jnp.log(jnp.cosh(x))", "jnp.logaddexp(x, -x) - jnp.log(2)", x=_HIGH),
    Form("jnp.log(jnp.sinh(x))", "jnp.logaddexp(x, -x) + jnp.log(jnp.tanh(x) / 2)", x=[150, 1]),
    Form("jnp.log(special.i0(x))", "jnp.abs(x) + jnp.log(special.i0e(x))", x=_HIGH),
    Form("jnp.log(special.i1(x))", "jnp.abs(x) + jnp.log(special.i1e(x))", x=[150, 1]),
    Form("jnp.log(special.gamma(x))", "special.gammaln(x)", x=[50, 1.5]),
    Form("jnp.log(special.factorial(x))", "special.gammaln(x + 1)", x=[50, 3]),
    Form("jnp.log(special.beta(a, b))", "special.betaln(a, b)", a=[100, 2], b=[120, 3]),
    Form("jnp.log(jnp.linalg.det(a))", "jnp.linalg.slogdet(a)[1]", a="jnp.diag(x)", x=[1e-15] * 4),
    Form(
        "jnp.log(jnp.abs(jnp.linalg.det(a)))",
        "jnp.linalg.slogdet(a)[1]",
        a="jnp.diag(x)",
        x=[-1e-15] * 5,
    ),
    Form(
        "jnp.log(jax.ops.segment_sum(jnp.exp(x), ids, num_segments=count))",
        """top = jax.ops.segment_max(jax.lax.stop_gradient(x), ids, num_segments=count);
            top + jnp.log(jax.ops.segment_sum(jnp.exp(x - top[ids]), ids, num_segments=count))""",
        x=_LOW,
        ids="jnp.array([0, 1, 1])",
        count=2,
    ),
    Form("jnp.log(special.ndtr(x))", "special.log_ndtr(x)", x=[-20, 1]),
    Form("jnp.log(1 - special.ndtr(x))", "special.log_ndtr(-x)", x=[6.5, 1]),
    Form("jnp.log(special.ndtr(b) - special.ndtr(a))", _FOLDED, a=[6, -21, -1], b=[7, -20, 2]),
    Form(
        f"jnp.log(stats.logistic.cdf({_NORMAL}))",
        "jax.nn.log_sigmoid((x - loc) / scale)",
        x=_LOW,
    ),
    Form(
        f"jnp.log(stats.laplace.cdf({_NORMAL}))",
        """z = (x - loc) / scale;
            jnp.where(z < 0, z, jnp.log(2 - jnp.exp(-jnp.abs(z)))) - jnp.log(2)""",
        x=_LOW,
    ),
    Form("jnp.log(special.erfc(x))", "jnp.log(2) + special.log_ndtr(-2**0.5 * x)", x=[15, 1]),
    Form("jnp.log(1 - special.erf(x))", "jnp.log(2) + special.log_ndtr(-2**0.5 * x)", x=[4.5, 1]),
    Form("jnp.log(1 + special.erf(x))", "jnp.log(2) + special.log_ndtr(2**0.5 * x)", x=[-4.5, 1]),
    Form("jnp.log(1 - 0.5 * (1 + special.erf(x)))", "special.log_ndtr(-2**0.5 * x)", x=[4.5, 1]),
    Form(
        """jnp.log(stats.norm.cdf(end, loc=loc, scale=scale) - stats.norm.cdf(start, loc=loc,
            scale=scale))""",
        f"a = (start - loc) / scale; b = (end - loc) / scale; {_FOLDED}",
        start=[13, -1],
        end=[15, 2],
        loc=1,
        scale=2,
    ),
)
# The same holds for every distribution that JAX gives these functions.
OF_A_DISTRIBUTION = (
    Form(f"jnp.log(stats.norm.pdf({_NORMAL}))", f"stats.norm.logpdf({_NORMAL})", x=[20, 1]),
    Form(f"jnp.log(stats.norm.cdf({_NORMAL}))", f"stats.norm.logcdf({_NORMAL})", x=[-20, 1]),
    Form(f"jnp.log(stats.norm.sf({_NORMAL}))", f"stats.norm.logsf({_NORMAL})", x=[20, 1]),
    Form(f"jnp.log(1 - stats.norm.cdf({_NORMAL}))", f"stats.norm.logsf({_NORMAL})", x=[6.5, 1]),
    Form(
        "jnp.log(stats.poisson.pmf(k, mu, loc=loc))",
        "stats.poisson.logpmf(k, mu, loc=loc)",
        k=90,
        mu=[2, 80],
    ),
)

_SUMS = "axis=axis, keepdims=keep"
_E: dict[str, Any] = {"a": "jnp.exp(x)", "b": "jnp.exp(y)", "x": _PAIR, "y": [[-152, -149], [0, 1]]}
_E1: dict[str, Any] = {"a": "jnp.exp(x)", "x": _PAIR}
# Each hands the log on to its parts, and helps only if one of those has a direct form.
INWARD = (
    Form("jnp.log10(a)", "jnp.log(a) / jnp.log(10)", **_E1),
    Form("jnp.log2(a)", "jnp.log(a) / jnp.log(2)", **_E1),
    Form("jnp.log(1 / a)", "-jnp.log(a)", **_E1),
    Form("jnp.log(a * b)", "jnp.log(a) + jnp.log(b)", **_E),
    Form("jnp.log(a / b)", "jnp.log(a) - jnp.log(b)", **_E),
    Form("jnp.log(jnp.sqrt(a))", "jnp.log(a) / 2", **_E1),
    Form("jnp.log(a**k)", "k * jnp.log(a)", **_E1, k=2),
    Form("jnp.log(1 + a)", "jax.nn.softplus(jnp.log(a))", a="2 * jnp.exp(x)", x=_HIGH),
    Form("jnp.log(a + b)", "jnp.logaddexp(jnp.log(a), jnp.log(b))", **_E),
    Form(
        "jnp.log(1 - jnp.clip(a, low, high))",
        "jnp.clip(jnp.log(1 - a), jnp.log(1 - high), jnp.log(1 - low))",
        a="jax.nn.sigmoid(x)",
        x=[25, 17.5, 1],
        low=1e-8,
        high=1 - 1e-8,
    ),
    Form(
        "jnp.log(special.erf(b) - special.erf(a))",
        "jnp.log(2) + jnp.log(special.ndtr(2**0.5 * b) - special.ndtr(2**0.5 * a))",
        a=[4.2, -1],
        b=[5, 1],
    ),
    Form(
        "jnp.log(a - b)",
        "larger = jnp.log(a); larger + jnp.log(-jnp.expm1(jnp.log(b) - larger))",
        **_E1,
        b="jnp.exp(y)",
        y=[[-152, -153], [0, 1]],
    ),
    Form(
        f"jnp.log(jnp.sum(w * a, {_SUMS}))",
        f"jax.nn.logsumexp(jnp.log(a), b=w, {_SUMS})",
        **_E1,
        w=[1, 2],
        axis=1,
    ),
    Form(
        f"jnp.log(jnp.sum(a, {_SUMS}, where=mask))",
        f"jax.nn.logsumexp(jnp.log(a), {_SUMS}, where=mask)",
        **_E1,
        axis=1,
    ),
    Form(
        f"jnp.log(jnp.mean(a, {_SUMS}))",
        f"logs = jnp.log(a); jax.nn.logsumexp(logs, {_SUMS}) - jnp.log(jnp.size(logs, axis=axis))",
        **_E1,
        axis=1,
    ),
    Form("jnp.log(jnp.cumsum(a))", "jax.lax.cumlogsumexp(jnp.log(a).ravel())", **_E1),
    Form(
        "jnp.log(jnp.cumsum(a, axis=axis))",
        "logs = jnp.log(a); jax.lax.cumlogsumexp(logs, axis=axis % logs.ndim)",
        **_E1,
        axis=-1,
    ),
    Form(
        "jnp.log(a @ w)",
        "jax.nn.logsumexp(jnp.log(a), axis=-1, b=w)",
        holds=lambda x: ndim(x["w"]) == 1,
        **_E1,
        w=[1, 2],
    ),
    Form(
        "jnp.log(w @ a)",
        "jax.nn.logsumexp(jnp.log(a), axis=-1, b=w)",
        holds=lambda x: ndim(x["a"]) == 1,
        a="jnp.exp(x)",
        x=_PAIR[0],
        w=[[1, 2], [3, 1]],
    ),
    Form(
        "jnp.log(a @ w)",
        "jax.nn.logsumexp(jnp.log(a)[..., None], axis=-2, b=w)",
        holds=lambda x: ndim(x["w"]) == 2,
        **_E1,
        w=[[1, 2], [3, 1]],
    ),
    Form(
        "jnp.log(w @ a)",
        "jax.nn.logsumexp(jnp.log(a), axis=-2, b=w[..., None])",
        holds=lambda x: ndim(x["a"]) == 2,
        a="jnp.exp(x)",
        x=[[-150, 1], [-151, 2]],
        w=[[1, 2], [3, 1]],
    ),
    Form("jnp.log(jnp.where(c, a, b))", "jnp.where(c, jnp.log(a), jnp.log(b))", **_E, c="x < y"),
    Form("jnp.log(jnp.maximum(a, b))", "jnp.maximum(jnp.log(a), jnp.log(b))", **_E),
    Form("jnp.log(jnp.minimum(a, b))", "jnp.minimum(jnp.log(a), jnp.log(b))", **_E),
    Form(
        "jnp.log(jnp.clip(a, low, high))",
        "jnp.clip(jnp.log(a), jnp.log(low), jnp.log(high))",
        **_E1,
        low=0,
        high=5,
    ),
)
# These help by themselves, as a product leaves the range long before its factors do.
OF_A_PRODUCT = (
    Form(f"jnp.log(jnp.prod(a, {_SUMS}))", f"jnp.sum(jnp.log(a), {_SUMS})", a=[1e-30, 1e-20, 2]),
    Form(
        "jnp.log(jnp.cumprod(a, axis=axis))",
        "jnp.cumsum(jnp.log(a), axis=axis)",
        a=[2, 1e-30, 1e-20],
    ),
    Form(
        "jnp.log(a**k)",
        "special.xlogy(k, a)",
        holds=lambda x: x["k"].head != "number",
        a=[30, 2],
        k=[40, 3],
    ),
)
_SPLIT = tuple(
    x for x in INWARD if x.before in ("jnp.log(a * b)", "jnp.log(a / b)", "jnp.log(a**k)")
)
_ONLY_MOVE = {"index", "take", "take_along_axis", "reshape", "ravel", "flatten", "squeeze"}
_ONLY_MOVE |= {
    "transpose",
    "swapaxes",
    "expand_dims",
    "broadcast_to",
    "diagonal",
    "max",
    "min",
    "astype",
}
_NEVER_NEGATIVE = ("abs", "square", "sqrt", "norm", "var", "std", "relu")
_SUMMED = ("logaddexp", "softplus", "logsumexp", "expm1")


class Logged(NamedTuple):
    """`form` is the one that did the good. `is_guessed` if a part was taken to be positive."""

    term: Term
    form: Form
    is_guessed: bool = False


class _Logs:
    def __init__(self, *, splits_products: bool = False) -> None:
        self._own = OF_A_PRODUCT + _SPLIT * splits_products
        self._known: dict[int, Logged | None] = {}

    def of(self, log: Term) -> Logged | None:
        if log.key not in self._known:
            self._known[log.key] = next(self._ways(log), None)
        return self._known[log.key]

    def _ways(self, log: Term) -> Iterator[Logged]:
        for form in (*DIRECT, *_of_distributions(log)):
            yield from (Logged(terms.filled(form.after, **x), form) for x in form.matches(log))
        for form in (*INWARD, *self._own):
            for bound in form.matches(log):
                term, found, left = self._inward(form, bound)
                is_term_of_sum = left and re.match(r"jnp.log\(a [-+]", form.before)
                if (found or form in self._own) and not is_term_of_sum:
                    is_guessed = (
                        "b=w" in form.after
                        or "a - b" in form.before
                        or any(x.is_guessed for x in found)
                    )
                    is_guessed |= bool(left) and form not in OF_A_PRODUCT
                    yield Logged(term, _more_telling(form, found), is_guessed)
        if log.head != "log" or not _only_moves(moved := log[0]):
            return
        if inner := self.of(terms.filled("jnp.log(x)", x=moved[0])):
            parts = {**(moved.parts or {}), 0: inner.term}
            yield inner._replace(term=dataclasses.replace(moved, parts=parts, aliases=()))

    def _inward(self, form: Form, bound: terms.Bindings) -> tuple[Term, list[Logged], list[Term]]:
        """Also gives the logs that were taken further, and those that stay, but for constants'."""
        found, left = list[Logged](), list[Term]()

        def further(term: Term) -> Term:
            if term.head != "log" or term[0].head == "negative" or is_positive_number(term[0]):
                return term
            if (logged := self.of(term)) is None:
                left.append(term)
                return term
            found.append(logged)
            return logged.term

        term = terms.filled(form.after, further, **bound)
        # Factors may be negative while their product is not.
        is_product = form in OF_A_PRODUCT or form.before.endswith("**k)") or len(left) > 1
        signed = [x for x in left if is_product and x[0].head not in _NEVER_NEGATIVE]
        term = term.replacing({x.key: terms.filled("jnp.log(jnp.abs(x))", x=x[0]) for x in signed})
        return term, found, left


def _more_telling(form: Form, found: list[Logged]) -> Form:
    """For a hint: `logsumexp` says more than that the log of `exp(x)` is x."""
    is_plain = not found or (found[0].form is DIRECT[0] and any(x in form.after for x in _SUMMED))
    return form if is_plain else found[0].form


def _only_moves(term: Term) -> bool:
    is_diagonal = term.head == "diag" and ndim(term) == 1
    is_transpose = not term.head and term.form[-1:] == (".T",)
    return 0 in term.arguments and (term.head in _ONLY_MOVE or is_diagonal or is_transpose)


def _of_distributions(log: Term) -> Iterator[Form]:
    for name in {x.head.partition(".")[0] for x in log.walk() if "." in x.head}:
        module = terms.located(f"jax.scipy.stats.{name}")
        for form in OF_A_DISTRIBUTION:
            old, new = (re.findall(r"stats\.\w+\.(\w+)", x)[0] for x in (form.before, form.after))
            if hasattr(module, old) and hasattr(module, new):
                parameters = inspect.signature(getattr(module, old)).parameters.values()
                listed = ", ".join(
                    x.name if x.default is x.empty else f"{x.name}={x.name}" for x in parameters
                )
                call, renamed = r"stats\.\w+(\.\w+)\([^)]*", rf"stats.{name}\1({listed}"
                yield Form(re.sub(call, renamed, form.before), re.sub(call, renamed, form.after))


def _logs(term: Term, splits_products: bool = True) -> Iterator[tuple[Term, Form]]:
    if term.head not in ("log", "log1p", "log2", "log10"):
        return
    if logged := _Logs().of(term) or _Logs(splits_products=splits_products).of(term):
        yield logged[:2]


def _edit_logs(context: Context) -> Iterator[Candidate]:
    """A loss that takes the logs of p and 1 - p needs both, though only one has failed so far."""
    for place in context.places(context.fault.downstream):
        for new, _ in _logs(place.term, context.fault.lost_digits):
            scope, logs = place.scope, _Logs()
            calls = (x for x in ast.walk(scope.function or place.node) if isinstance(x, ast.Call))
            others = [Place(scope, x) for x in calls if scope.file.function_of(x) is scope.function]
            sources = {
                x.key
                for x in place.term.walk()
                if x.head in ("sigmoid", "tanh") or (x.head == "exp" and _is_logistic(place.term))
            }
            kin = {
                other: logged.term
                for other in others
                if other.term.head in ("log", "log1p") and not _is_nested(other, place)
                if any(x.key in sources for x in other.term.walk())
                if (logged := logs.of(other.term)) and not logged.is_guessed
            }
            yield editing.edited({place: new, **kin})
            if kin:
                yield editing.edited({place: new})


def _is_logistic(term: Term) -> bool:
    return any(any(terms.matches("1 / (1 + jnp.exp(x))", x)) for x in term.walk())


def _is_nested(one: Place, other: Place) -> bool:
    return one.term.holds(other.term) or other.term.holds(one.term)


def _quotients(term: Term) -> Iterator[tuple[Term, Form]]:
    """Factors that are exponentials of something go under one `exp`. The rest keep their signs."""
    if term.head not in ("multiply", "divide", "power", "sqrt") or term.parts is None:
        return
    logs, exponents, factors = _Logs(), list[tuple[Term, bool]](), list[tuple[Term, bool]]()
    for factor, divides in _factors(term):
        logged = logs.of(terms.filled("jnp.log(x)", x=factor))
        if logged is None or (logged.is_guessed and not divides):
            factors.append((factor, divides))
            continue
        for part, is_negated in _summands(logged.term):
            is_log = part.head == "log" and not part.aliases
            (factors if is_log else exponents).append(
                (part[0] if is_log else part, is_negated != divides)
            )
    if len(exponents) > (term.head in ("multiply", "divide")):
        total = _folded(sorted(exponents, key=lambda x: x[1]), "a + b", "a - b", "-b")
        factors.append((terms.filled("jnp.exp(x)", x=total), False))
        factors = [x for x in factors if x[0].value != 1]
        yield (
            _folded(sorted(factors, key=lambda x: x[1]), "a * b", "a / b", "1 / b"),
            ONE_EXPONENT.forms[0],
        )


def _factors(term: Term, divides: bool = False) -> Iterator[tuple[Term, bool]]:
    if term.head in ("multiply", "divide") and term.parts:
        yield from _factors(term[0], divides)
        yield from _factors(term[1], divides != (term.head == "divide"))
    else:
        yield term, divides


def _summands(term: Term, is_negated: bool = False) -> Iterator[tuple[Term, bool]]:
    """Of the sums that the forms have made. The user's own stay whole."""
    if term.head in ("add", "subtract") and not term.aliases:
        yield from _summands(term[0], is_negated)
        yield from _summands(term[1], is_negated != (term.head == "subtract"))
    else:
        yield term, is_negated


def _folded(
    parts: list[tuple[Term, bool]], combined: str, inverse: str, first_inverse: str
) -> Term:
    (total, is_inverse), *rest = parts
    total = terms.filled(first_inverse, b=total) if is_inverse else total
    for part, is_inverse in rest:
        total = terms.filled(inverse if is_inverse else combined, a=total, b=part)
    return total


_CAUSES = ("overflow", "pole", "singular_derivative", "masked_gradient", "library_gave_up", "mask")

LOG_SPACE = Rule(
    name="log-space",
    explanation="It gives the same log, without forming the number that leaves the dtype's range.",
    is_exact=True,
    fits=lambda fault: fault.cause in _CAUSES or fault.lost_digits,
    is_advised=lambda fault: fault.lost_digits,
    looks_at=lambda fault: fault.downstream,
    forms=(*DIRECT, *OF_A_DISTRIBUTION, *INWARD, *OF_A_PRODUCT),
    rewrite=_logs,
    edits=_edit_logs,
)
ONE_EXPONENT = Rule(
    name="one-exponent",
    explanation="The logs of factors that leave the dtype's range are added before the `exp`.",
    is_exact=True,
    fits=lambda fault: fault.cause in _CAUSES,
    is_advised=lambda fault: fault.cause == "overflow" or fault.how == "underflow",
    looks_at=lambda fault: fault.downstream[::-1],
    forms=(
        Form(
            "w * jnp.exp(x) / jnp.exp(y)", "w * jnp.exp(x - y)", w=[-2, 3], x=[150, 1], y=[149, 2]
        ),
    ),
    rewrite=_quotients,
)
