"""Rules that choose a value where mathematics gives none, or where rounding has lost it."""

import ast
import inspect
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from nanguard._diagnosis.fixes import editing, terms
from nanguard._diagnosis.fixes.editing import Candidate, Editor
from nanguard._diagnosis.fixes.fault import Fault
from nanguard._diagnosis.fixes.files import Splice
from nanguard._diagnosis.fixes.rule import (
    Context,
    Form,
    Rule,
    is_positive_number,
    ndim,
    never,
)
from nanguard._diagnosis.fixes.terms import Bindings

_SUMS = "axis=axis, keepdims=keep"
_ALL = f"{_SUMS}, where=mask"
_ROOT = "jnp.where({0} == 0, 0, jnp.sqrt(jnp.where({0} == 0, 1, {0})))"
_AT_EDGE = """at_edge = jnp.abs(x) {0} 1;
    jnp.where(at_edge, {1}(jnp.sign(x)), {1}(jnp.where(at_edge, 0, x)))"""
_INSIDE_ONE = "jnp.where(jnp.abs(x) >= 1, jnp.sign(x) * (1 - jnp.finfo(x.dtype).eps), x)"
_INSIDE_UNIT = "jnp.clip(x, jnp.finfo(x.dtype).tiny, 1 - jnp.finfo(x.dtype).epsneg)"
_ABOVE_ONE = 1 + 2**-23
_ROWS, _HALF = [[1, 1.5], [3, 5]], "x > 2"


def _is_euclidean(bound: Bindings) -> bool:
    is_of_vectors = ndim(bound["x"]) == 1 or isinstance(bound["axis"].value, int)
    is_real = not jnp.issubdtype(getattr(bound["x"].seen, "dtype", float), jnp.complexfloating)
    return is_real and (
        bound["order"].value in (None, "fro")
        or (bound["order"].value == 2 and is_of_vectors)
        or not bound["order"].head
    )


SAFE_DERIVATIVE = Rule(
    name="safe-derivative",
    explanation="The values stay the same. It chooses 0 for the derivative at that one point.",
    is_exact=False,
    fits=lambda fault: (
        fault.is_differentiated
        and fault.cause in ("singular_derivative", "masked_gradient", "pole")
    ),
    is_advised=lambda fault: (
        fault.cause == "singular_derivative"
        and not any(
            fault.evidence.values[-1:]
            if fault.evidence.op.name == "div"
            else fault.evidence.values[:1]
        )
    ),
    forms=(
        Form("jnp.sqrt(x)", _ROOT.format("x"), x=[0, 4], gives=0),
        Form(
            f"jnp.linalg.norm(x, ord=order, {_SUMS})",
            f"squares = jnp.sum(x**2, {_SUMS}); {_ROOT.format('squares')}",
            holds=_is_euclidean,
            x=[[0, 0], [3, 4]],
            axis=1,
            gives=0,
        ),
        Form(
            f"jnp.linalg.norm(x, ord=order, {_SUMS})",
            f"""safe = jnp.where(jnp.all(x == 0, axis=axis, keepdims=True), 1, x);
                length = jnp.linalg.norm(safe, ord=order, {_SUMS});
                jnp.where(jnp.all(x == 0, {_SUMS}), 0, length)""",
            x=[[0, 0], [3, 4]],
            order=3,
            axis=1,
            gives=0,
        ),
        Form(
            f"jnp.std(x, ddof=ddof, {_ALL})",
            f"variance = jnp.var(x, ddof=ddof, {_ALL}); {_ROOT.format('variance')}",
            x=[[1, 1], [3, 4]],
            axis=1,
            gives=0,
        ),
        Form(
            "x**p",
            "jnp.where(x == 0, 0, jnp.where(x == 0, 1, x)**p)",
            holds=lambda x: is_positive_number(x["p"]),
            x=[0, 4],
            p=0.3,
            gives=0,
        ),
        Form(
            "x**p",
            "jnp.where(x == 0, jax.lax.stop_gradient(x**p), jnp.where(x == 0, 1, x)**p)",
            x=[0, 4],
            p=[0.3, 0.4],
            gives=0,
        ),
        Form(
            "jnp.cbrt(x)",
            "jnp.where(x == 0, 0, jnp.cbrt(jnp.where(x == 0, 1, x)))",
            x=[0, 4],
            gives=0,
        ),
        Form(
            "jnp.angle(z)",
            "jnp.angle(jnp.where(z == 0, 1, z))",
            z="x + 1j * y",
            x=[0, 4],
            y=[0, 1],
            gives=0,
        ),
        Form(
            "jnp.arctan2(y, x)",
            "jnp.arctan2(y, jnp.where((x == 0) & (y == 0), 1, x))",
            y=[0, 1],
            x=[0, 2],
            gives=0,
        ),
        Form(
            "jnp.arccos(x)",
            _AT_EDGE.format("==", "jnp.arccos"),
            x=[-1, 1, 0.5],
            gives=np.pi,
        ),
        Form(
            "jnp.arcsin(x)",
            _AT_EDGE.format("==", "jnp.arcsin"),
            x=[1, -1, 0.5],
            gives=np.pi / 2,
        ),
        Form(
            "jnp.arccosh(x)",
            "jnp.where(x == 1, 0, jnp.arccosh(jnp.where(x == 1, 2, x)))",
            x=[1, 3],
            gives=0,
        ),
        Form(
            "special.xlogy(p, q)",
            "special.xlogy(p, jnp.where(p == 0, 1, q))",
            p=[0, 0.5],
            q=[0, 0.3],
            gives=0,
        ),
        Form("special.entr(p)", "special.entr(jnp.where(p == 0, 1, p))", p=[0, 0.5], gives=0),
    ),
)

_APART = """jnp.where((jnp.diff(values) == 0).any(-1) | (values[..., -1] == 0), 3e-4, 0) *
    (jnp.abs(values).max(-1) + 1e-6)"""
_RAMP = "gap[..., None, None] * jnp.eye(*a.shape[-2:]) * jnp.linspace(1, 2, a.shape[-1])"
SEPARATE_VALUES = Rule(
    name="separate-values",
    explanation="""If eigenvalues or singular values repeat, it moves the diagonal by 3 to 6 parts
        in 10,000, which chooses the vectors.""",
    is_exact=False,
    fits=lambda fault: fault.cause == "singular_derivative",
    is_advised=never,
    forms=(
        Form(
            "jnp.linalg.eigh(a)",
            f"""values = jnp.linalg.eigvalsh(jax.lax.stop_gradient(a));
                gap = {_APART};
                jnp.linalg.eigh(a + {_RAMP})""",
            a=[[[2, 0], [0, 2]], [[3, 1], [1, 2]]],
            then="(lambda r: r[0][..., None] + r[1]**2)",
            gives=3,
        ),
        Form(
            "jnp.linalg.svd(a, full_matrices=full)",
            f"""values = jnp.linalg.svdvals(jax.lax.stop_gradient(a));
                gap = {_APART};
                jnp.linalg.svd(a + {_RAMP}, full_matrices=full)""",
            a=[[[2, 0], [0, 2]], [[3, 1], [1, 2]]],
            full=False,
            then="(lambda r: r[0] @ r[2])",
            gives=1,
        ),
    ),
)

ZERO_LOG_ZERO = Rule(
    name="zero-log-zero",
    explanation="It chooses 0 for a term whose p is 0.",
    is_exact=False,
    fits=lambda fault: fault.cause == "pole" and not fault.lost_digits,
    is_advised=lambda fault: (
        fault.evidence.nan_maker() in fault.onward[1:2] or fault.evidence.values == [0, 0]
    ),
    looks_at=lambda fault: [op for op in fault.downstream[1:3] if op.name == "mul"][:1],
    forms=(
        Form(
            "p * jnp.log1p(q)",
            "p * jnp.log1p(jnp.where(p == 0, 0, q))",
            p=[0, 0.5],
            q=[-1, 0.3],
            gives=0,
        ),
        Form(
            "p * jnp.log(q)",
            "special.xlogy(p, q)",
            under_grad=False,
            p=[0, 0.5],
            q=[0, 0.3],
            gives=0,
        ),
        Form(
            "p * jnp.log(q)",
            "p * jnp.log(jnp.where(p == 0, 1, q))",
            under_grad=True,
            p=[0, 0.5],
            q=[0, 0.3],
            gives=0,
        ),
    ),
)

_COUNT = f"jnp.sum(jnp.ones_like(x), {_ALL})"
_FEWER = f"x, ddof=jnp.minimum(ddof, {_COUNT} - 1), {_ALL}"
_ONE_SAMPLE: dict[str, Any] = {"x": _ROWS, "mask": "x > 1.2", "axis": 1, "ddof": 1, "gives": 0}
EMPTY_QUOTIENT = Rule(
    name="empty-quotient",
    explanation="""It divides by 1 in place of 0, and so chooses 0 for 0 / 0, as for a mean of
        nothing. That is wrong if the step has another limit there.""",
    is_exact=False,
    fits=lambda fault: (
        (
            fault.is_zero_by_zero
            and fault.how not in ("underflow", "cancellation")
            and not fault.is_from_a_setting
        )
        or fault.cause == "library_gave_up"
    ),
    is_advised=lambda fault: not fault.lost_digits,
    forms=(
        Form(
            "a / divisor",
            "a / jnp.where(divisor == 0, 1, divisor)",
            a=[0, 3],
            divisor=[0, 2],
            gives=0,
        ),
        Form(
            f"jnp.mean(x, {_ALL})",
            f"jnp.sum(x, {_ALL}) / jnp.maximum({_COUNT}, 1)",
            x=_ROWS,
            mask=_HALF,
            axis=1,
            gives=0,
        ),
        Form(
            f"jnp.nanmean(x, {_SUMS})",
            f"jnp.nansum(x, {_SUMS}) / jnp.maximum(jnp.sum(~jnp.isnan(x), {_SUMS}), 1)",
            x="jnp.where(y > 2, y, jnp.nan)",
            y=_ROWS,
            axis=1,
            gives=0,
        ),
        Form(
            "jnp.average(x, axis=axis, weights=w)",
            """total = jnp.sum(w * jnp.ones_like(x), axis=axis);
                jnp.sum(w * x, axis=axis) / jnp.where(total == 0, 1, total)""",
            x=_ROWS,
            w=[[0, 0], [1, 2]],
            axis=1,
            gives=0,
        ),
        Form(f"jnp.var(x, ddof=ddof, {_ALL})", f"jnp.var({_FEWER})", **_ONE_SAMPLE),
        Form(
            f"jnp.std(x, ddof=ddof, {_ALL})",
            f"variance = jnp.var({_FEWER}); {_ROOT.format('variance')}",
            **_ONE_SAMPLE,
        ),
    ),
)

_MASKED: dict[str, Any] = {"x": "jnp.where(y > 2, y, -jnp.inf)", "y": _ROWS}
EMPTY_ROW = Rule(
    name="empty-row",
    explanation="It chooses 0 for a row or a segment in which everything is masked.",
    is_exact=False,
    fits=lambda fault: fault.cause in ("mask", "empty_reduction"),
    forms=(
        Form(
            "jax.nn.softmax(x, axis=axis)",
            "jax.nn.softmax(x, axis=axis, where=x != -jnp.inf)",
            **_MASKED,
            gives=0,
        ),
        Form(
            "jax.nn.log_softmax(x, axis=axis)",
            """is_empty = jnp.all(x == -jnp.inf, axis=axis, keepdims=True);
                jnp.where(is_empty, 0, jax.nn.log_softmax(jnp.where(is_empty, 0, x), axis=axis))""",
            **_MASKED,
            gives=0,
        ),
        Form(
            "x - jnp.max(x, axis=axis, keepdims=keep)",
            """largest = jnp.max(x, axis=axis, keepdims=keep);
                x - jnp.where(largest == -jnp.inf, 0, largest)""",
            **_MASKED,
            axis=1,
            keep=True,
            then="jnp.exp",
            gives=0,
        ),
    ),
)
EMPTY_EXTREMUM = Rule(
    name="empty-extremum",
    explanation="It chooses 0 for a max or min of nothing.",
    is_exact=False,
    fits=lambda fault: (
        fault.cause == "empty_reduction" and not fault.origin[0].name.startswith("reduce_window")
    ),
    forms=(
        Form(
            "largest",
            "jnp.where(jnp.isinf(largest), 0, largest)",
            largest="jax.ops.segment_max(x, jnp.array([1, 1]), 2)",
            x=[1, 2],
            gives=0,
        ),
    ),
)


def _is_true_pole(fault: Fault) -> bool:
    return fault.cause == "pole" and not (
        fault.lost_digits or fault.is_zero_by_zero or fault.is_from_a_setting
    )


_TINY = "jnp.where(x == 0, jnp.finfo(jnp.result_type(x, float)).tiny, x)"
_SMALL = "jnp.where(x == 0, jnp.finfo(jnp.result_type(x, float)).eps, x)"
DROPPED_POLE = Rule(
    name="dropped-pole",
    explanation="It chooses 0 for a term that divides by 0, which leaves that term out.",
    is_exact=False,
    fits=_is_true_pole,
    is_advised=never,
    forms=(
        Form(
            "a / x",
            "jnp.where(x == 0, 0, a / jnp.where(x == 0, 1, x))",
            a=[1, 3],
            x=[0, 2],
            gives=0,
        ),
        Form(
            "x**p",
            "jnp.where(x == 0, 0, jnp.where(x == 0, 1, x)**p)",
            holds=lambda x: not is_positive_number(x["p"]),
            x=[0, 2],
            p=-0.5,
            gives=0,
        ),
        Form(
            "jax.lax.rsqrt(x)",
            "jnp.where(x == 0, 0, jax.lax.rsqrt(jnp.where(x == 0, 1, x)))",
            x=[0, 2],
            gives=0,
        ),
    ),
)
FLOOR = Rule(
    name="floor",
    explanation="""It chooses a tiny number in place of an exact 0, so the result there is large,
        and finite.""",
    is_exact=False,
    fits=_is_true_pole,
    is_advised=never,
    forms=(
        Form(
            "jnp.log1p(x)",
            "jnp.log1p(jnp.where(x == -1, jnp.finfo(x.dtype).epsneg - 1, x))",
            x=[-1, 2],
            gives=-24 * np.log(2),
        ),
        Form("jnp.log(x)", f"jnp.log({_TINY})", x=[0, 2], gives=-126 * np.log(2)),
        Form("jnp.log2(x)", f"jnp.log2({_TINY})", x=[0, 2], gives=-126),
        Form("jnp.log10(x)", f"jnp.log10({_TINY})", x=[0, 2], gives=-126 * np.log10(2)),
        Form(
            "special.xlogy(p, x)",
            f"special.xlogy(p, {_TINY})",
            p=[1, 1],
            x=[0, 2],
            gives=-126 * np.log(2),
        ),
        Form("a / x", f"a / {_SMALL}", a=[1, 3], x=[0, 2], gives=2**23),
    ),
)

CLAMP = Rule(
    name="clamp",
    explanation="""Only rounding left the domain, so it chooses the value at the edge. It would also
        hide an operand that is far outside.""",
    is_exact=False,
    fits=lambda fault: fault.cause == "outside_domain" and fault.how == "cancellation",
    forms=(
        Form(
            "jnp.sqrt(x)",
            "jnp.sqrt(jnp.maximum(x, 0))",
            under_grad=False,
            x="y - 1",
            y=[1 - 2**-24, 5],
            gives=0,
        ),
        Form(
            "jnp.sqrt(x)",
            "jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))",
            under_grad=True,
            x="y - 1",
            y=[1 - 2**-24, 5],
            gives=0,
        ),
        Form(
            "x**p",
            "jnp.where(x <= 0, 0, jnp.where(x <= 0, 1, x)**p)",
            x="y - 1",
            y=[1 - 2**-24, 5],
            p=0.3,
            gives=0,
        ),
        *(
            form
            for name, edge in (("arccos", 0), ("arcsin", np.pi / 2))
            for form in (
                Form(
                    f"jnp.{name}(x)",
                    f"jnp.{name}(jnp.clip(x, -1, 1))",
                    under_grad=False,
                    x=[_ABOVE_ONE, 0.5],
                    gives=edge,
                ),
                Form(
                    f"jnp.{name}(x)",
                    _AT_EDGE.format(">=", f"jnp.{name}"),
                    under_grad=True,
                    x=[_ABOVE_ONE, 0.5],
                    gives=edge,
                ),
            )
        ),
        Form(
            "jnp.arccosh(x)",
            "jnp.where(x <= 1, 0, jnp.arccosh(jnp.where(x <= 1, 2, x)))",
            x=[1 - 2**-24, 3],
            gives=0,
        ),
    ),
    overrules=True,
)
CLAMPED_DIFFERENCE = Rule(
    name="clamped-difference",
    explanation="Only rounding made this difference negative, so it chooses 0 for a negative one.",
    is_exact=False,
    fits=CLAMP.fits,
    is_advised=never,
    looks_at=lambda fault: [op for op in fault.upstream if op.name == "sub"][:1],
    forms=(
        Form(
            "a - b",
            "jnp.maximum(a - b, 0)",
            a=[1e4 - 2**-10, 5],
            b=[1e4, 1],
            then="(lambda v: jnp.sqrt(v + 1e-6))",
            gives=1e-3,
        ),
    ),
    overrules=True,
)
INSIDE_THE_RIM = Rule(
    name="inside-the-rim",
    explanation="""It chooses the nearest operand inside the domain, where the result is large, and
        finite.""",
    is_exact=False,
    fits=lambda fault: fault.cause in ("pole", "library_gave_up") or CLAMP.fits(fault),
    is_advised=never,
    looks_at=lambda fault: fault.onward[:2],
    forms=(
        Form("jnp.arctanh(x)", f"jnp.arctanh({_INSIDE_ONE})", x=[1, 0.5], gives=8.3178),
        Form(
            "jnp.log((1 + x) / (1 - x))",
            f"2 * jnp.arctanh({_INSIDE_ONE})",
            x=[1, 0.5],
            gives=16.6355,
        ),
        Form("special.erfinv(x)", f"special.erfinv({_INSIDE_ONE})", x=[1, 0.5], gives=3.7439),
        Form("special.ndtri(x)", f"special.ndtri({_INSIDE_UNIT})", x=[1, 0.5], gives=5.2947),
        Form(
            "stats.norm.ppf(x, loc=loc, scale=scale)",
            f"stats.norm.ppf({_INSIDE_UNIT}, loc=loc, scale=scale)",
            x=[1, 0.5],
            gives=5.2947,
        ),
        Form("special.logit(x)", f"special.logit({_INSIDE_UNIT})", x=[1, 0.5], gives=16.6355),
        Form("jnp.log(x / (1 - x))", f"special.logit({_INSIDE_UNIT})", x=[1, 0.4], gives=16.6355),
        Form(
            "stats.beta.logpdf(x, a, b)",
            f"stats.beta.logpdf({_INSIDE_UNIT}, a, b)",
            x=[1, 0.4],
            a=1,
            b=2,
            gives=-15.9424,
        ),
    ),
    overrules=True,
)


def _is_singular_by_rounding(fault: Fault) -> bool:
    evidence = fault.evidence
    if (
        fault.cause != "singular_matrix"
        or evidence.op.name != "cholesky"
        or evidence.matrix is None
    ):
        return False
    low, high = np.linalg.eigvalsh(evidence.matrix)[[0, -1]]
    return bool(
        high > 0 and low >= -len(evidence.matrix) * float(jnp.finfo(evidence.dtype).eps) * high
    )


def _jittered(size: str) -> str:
    failed = "jnp.isnan(jnp.linalg.cholesky(jax.lax.stop_gradient(matrix))).any((-2, -1))"
    rounding = f"{size} * jnp.finfo(matrix.dtype).eps * jnp.trace(matrix, axis1=-2, axis2=-1)"
    eye = "jnp.eye(matrix.shape[-1], dtype=matrix.dtype)"
    return f"jitter = jnp.where({failed}, {rounding}, 0); matrix + jitter[..., None, None] * {eye}"


def _jitters(context: Context) -> Iterator[Candidate]:
    """The factorisation may be inside any call that takes a matrix, such as a log-density."""
    for place in context.places(context.fault.origin):
        squares = [
            x
            for x in place.term.arguments.values()
            if (ndim(x) or 0) > 1 and x.seen.shape[-1] == x.seen.shape[-2]
        ]
        for size in ("2", "2 * matrix.shape[-1]"):
            for matrix in squares[::-1]:
                mended = {matrix.key: terms.filled(_jittered(size), matrix=matrix)}
                yield editing.edited({place: place.term.replacing(mended)})


JITTER = Rule(
    name="jitter",
    explanation="""If the factorisation fails, it adds as much to the diagonal as rounding may have
        taken.""",
    is_exact=False,
    fits=_is_singular_by_rounding,
    is_advised=never,
    forms=(
        Form(
            "jnp.linalg.cholesky(matrix)",
            _jittered("2").replace("; ", "; jnp.linalg.cholesky(") + ")",
            matrix=[[[1, 1], [1, 1]], [[2, 1], [1, 2]]],
            gives=1,
        ),
    ),
    edits=_jitters,
    overrules=True,
)
LEAST_NORM = Rule(
    name="least-norm",
    explanation="It chooses the least-squares solution of least norm.",
    is_exact=False,
    fits=lambda fault: fault.cause == "singular_matrix",
    forms=(
        Form(
            "jnp.linalg.solve(a, b)",
            "jnp.linalg.lstsq(a, b)[0]",
            under_grad=False,
            holds=lambda x: ndim(x["a"]) in (None, 2),
            a=[[2, 0], [0, 0]],
            b=[1, 1],
            gives=0.5,
        ),
        Form(
            "jnp.linalg.solve(a, b)",
            "jnp.linalg.pinv(a) @ b",
            holds=lambda x: ndim(x["a"]) in (None, 2) or ndim(x["b"]) == ndim(x["a"]),
            a=[[2, 0], [0, 0]],
            b=[1, 1],
            gives=0.5,
        ),
        Form(
            "jnp.linalg.inv(a)",
            "jnp.linalg.pinv(a)",
            a=[[[4, 0], [0, 0]], [[2, 1], [1, 2]]],
            gives=0.25,
        ),
    ),
)


def _epsilons(context: Context) -> Iterator[Candidate]:
    for place in context.places(context.fault.origin):
        call, file = place.node, place.scope.file
        if not (
            isinstance(call, ast.Call) and inspect.isfunction(callee := place.scope.seen(call.func))
        ):
            continue
        for name, parameter in inspect.signature(callee).parameters.items():
            if (
                name in ("eps", "epsilon")
                and not parameter.default
                and name not in {x.arg for x in call.keywords}
            ):
                end = len(file.text[: file.span(call)[1] - 1].rstrip())
                editor = Editor(place.scope)
                editor.splices.append(
                    Splice(end, end, f"{',' * (file.text[end - 1] != ',')} {name}=1e-12")
                )
                yield Candidate(editor.result())


OWN_EPSILON = Rule(
    name="own-epsilon",
    explanation="It chooses the value that the library gives there with an epsilon of 1e-12.",
    is_exact=False,
    fits=lambda fault: (
        fault.cause in ("pole", "singular_derivative") and fault.origin[0].site.inside
    ),
    is_advised=never,
    forms=(
        Form(
            "optax.cosine_similarity(x, y)",
            "optax.cosine_similarity(x, y, epsilon=1e-12)",
            x=[[0, 0], [1, 2]],
            y=[[1, 1], [2, 1]],
            gives=0,
        ),
    ),
    edits=_epsilons,
)
