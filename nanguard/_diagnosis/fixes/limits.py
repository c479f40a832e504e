"""Rules for a 0 / 0 that has a limit."""

import ast
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from nanguard._diagnosis.fixes import editing, terms
from nanguard._diagnosis.fixes.editing import Candidate
from nanguard._diagnosis.fixes.fault import Fault
from nanguard._diagnosis.fixes.reading import Place
from nanguard._diagnosis.fixes.rule import Context, Form, Rule, never
from nanguard._diagnosis.fixes.terms import Term
from nanguard._errors import import_extra

_ARITHMETIC = {"add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "divide": "{} / {}"}
_ARITHMETIC |= {"power": "{} ** {}", "negative": "-{}", "square": "{} ** 2", "reciprocal": "1 / {}"}
_ARITHMETIC |= {"expm1": "exp({}) - 1", "log1p": "log(1 + {})", "sigmoid": "1 / (1 + exp(-{}))"}
_ARITHMETIC |= {"log2": "log({}, 2)", "log10": "log({}, 10)", "arctan2": "atan2({}, {})"}
_FUNCTIONS = (
    "exp log sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh erf"
)
_ARITHMETIC |= {name: name.replace("arc", "a") + "({})" for name in _FUNCTIONS.split()}
_PLAIN = ("add", "subtract", "multiply", "divide", "negative")
_MOST_TERMS = 60
_DEEPEST_ZERO = 5  # as in a quotient by x**5
_SHORT = 10  # operations


def _elementwise(term: Term) -> list[Term]:
    """The terms that it is a formula of, outermost first, down to those that are no formula."""
    found = {term.key: term}
    queue = [term]
    for outer in queue:  # it grows meanwhile
        for part in outer.arguments.values() if outer.head in _ARITHMETIC else ():
            if (
                part.head != "number"
                and found.setdefault(part.key, part) is part
                and part not in queue
            ):
                queue.append(part)
    return queue


def _shared(term: Term) -> list[Term]:
    """What both sides of a quotient or a difference depend on."""
    sides = [_elementwise(x) for x in term.arguments.values()] if term.head in _PLAIN else []
    return [x for x in sides[1] if x.key in {y.key for y in sides[0]}] if len(sides) == 2 else []


def _may_have_a_limit(fault: Fault) -> bool:
    """As far as the program shows. `hits / (hits + misses)` has none."""
    if not fault.is_zero_by_zero:
        return False
    if not (shared := _shared(term := fault.term_of(fault.origin[0]))):
        return False
    is_curved = any(
        x.head in _ARITHMETIC and x.head not in _PLAIN and x.holds(shared[0])
        for x in _elementwise(term)
    )
    leaves = {x.key for x in _elementwise(term[1]) if x.head not in _ARITHMETIC}
    return is_curved or leaves <= {x.key for x in _elementwise(term[0])}


class _Symbolic:
    """A term as a SymPy function of one of its parts. The parts without that are symbols."""

    def __init__(self, term: Term, variable: Term) -> None:
        self.sympy, self.variable = import_extra("sympy", "fixes"), variable
        self.x = self.sympy.Symbol("x", real=True)
        self.symbols = {"x": variable}
        self.function = self._of(term)

    def _of(self, term: Term) -> Any:
        if term.key == self.variable.key:
            return self.x
        if term.head == "number" and isinstance(term.value, int | float):
            return (
                self.sympy.Rational(repr(term.value)) if abs(term.value) < 1e300 else self.sympy.oo
            )
        parts = term.arguments
        is_formula = term.head in _ARITHMETIC and len(parts) == _ARITHMETIC[term.head].count("{")
        if is_formula and any(x.key == self.variable.key for x in _elementwise(term)):
            operands = {f"p{key}": self._of(parts[key]) for key in range(len(parts))}
            return self.sympy.sympify(_ARITHMETIC[term.head].format(*operands), operands)
        name = next(
            (k for k, x in self.symbols.items() if x.key == term.key), f"c{len(self.symbols)}"
        )
        self.symbols[name] = term
        return self.sympy.Symbol(name, positive=True)

    def singular_points(self) -> list[Any]:
        sympy, x = self.sympy, self.x
        linear = (y for y in self.function.atoms(sympy.Add) if y.has(x) and not y.diff(x).has(x))
        roots = sorted((sympy.cancel(-y.subs(x, 0) / y.diff(x)) for y in linear), key=str)
        points = dict.fromkeys([sympy.Integer(0), sympy.Integer(1), *roots])
        return [point for point in points if self.function.subs(x, point) is sympy.nan]

    def series(self, point: Any, order: int) -> list[Any] | None:
        """The first Taylor coefficients: those of the numerator, divided by the denominator's."""
        sympy = self.sympy
        top, bottom = (
            self._taylor(x, point) for x in sympy.fraction(sympy.together(self.function))
        )
        for a, b in itertools.islice(zip(top, bottom, strict=True), _DEEPEST_ZERO + 1):
            if a is None or b is None:
                return self._beside_a_root(point, order)
            if b != 0:
                break
            if a != 0:
                return None  # a pole
        else:
            return None
        coefficients, divisors = [sympy.cancel(a / b)], [b]
        for a, b in itertools.islice(zip(top, bottom, strict=True), order - 1):
            if a is None or b is None:
                return self._beside_a_root(point, order)
            divisors.append(b)
            known = sum(c * d for c, d in zip(coefficients, divisors[:0:-1], strict=True))
            coefficients.append(sympy.factor((a - known) / divisors[0]))
        return coefficients

    def _taylor(self, function: Any, point: Any) -> Iterator[Any]:
        """None stands for a derivative that is not finite."""
        for degree in itertools.count(1):
            value = self.sympy.expand(function.subs(self.x, point))
            yield None if value.has(self.sympy.nan, self.sympy.zoo, self.sympy.oo) else value
            function = function.diff(self.x) / degree

    def _beside_a_root(self, point: Any, order: int) -> list[Any] | None:
        """As for `arccos(x) / sqrt(1 - x**2)`. SymPy's general series is slow, so only if short."""
        sympy, h = self.sympy, self.sympy.Symbol("h", positive=True)
        sides = []
        for sign in (1, -1) if sympy.count_ops(self.function) <= _SHORT else ():
            with contextlib.suppress(ArithmeticError, NotImplementedError, ValueError):
                series = sympy.series(self.function.subs(self.x, point + sign * h), h, 0, order)
                if not (series := sympy.expand(series.removeO())).is_polynomial(h):
                    return None
                if not series.has(sympy.I):
                    sides.append([series.coeff(h, i) * sign**i for i in range(order)])
        return sides[0] if sides and sides[0] == sides[-1] else None

    def formula(self, expression: Any) -> str:
        """For `terms.filled`, with `symbols`."""
        tree = ast.parse(str(expression), mode="eval")
        names = {"E": "jnp.e", "pi": "jnp.pi", "Abs": "jnp.abs", "erf": "special.erf"}
        for node in (
            x for x in ast.walk(tree) if isinstance(x, ast.Name) and x.id not in self.symbols
        ):
            node.id = names.get(node.id) or "jnp." + (
                "arc" + node.id[1:] if node.id[0] == "a" else node.id
            )
        return ast.unparse(tree)


def _with_limits(term: Term, is_differentiated: bool) -> Iterator[tuple[Term, str]]:
    if len(_elementwise(term)) > _MOST_TERMS:
        return
    for variable in _shared(term):
        symbolic = _Symbolic(term, variable)
        for point in symbolic.singular_points():
            # The second try also covers a second derivative, and a divisor that only rounds to 0.
            for order, is_exactly_there in ((1 + is_differentiated, True), (3, False)):
                if (coefficients := symbolic.series(point, order)) is None:
                    break
                yield _guarded(term, symbolic, point, coefficients, is_exactly_there)


def _guarded(
    term: Term, symbolic: _Symbolic, point: Any, coefficients: list[Any], is_exactly_there: bool
) -> tuple[Term, str]:
    sympy, formula, bound = symbolic.sympy, symbolic.formula, dict(symbolic.symbols)
    offset = symbolic.x - point
    parts = [
        c * offset**i if point == 0 else sympy.Mul(c, offset**i, evaluate=c == 1 or not i)
        for i, c in enumerate(coefficients)
        if c != 0
    ]
    series = " + ".join(map(formula, parts)).replace("+ -", "- ") or "0"
    test = f"x == {formula(point)}" if is_exactly_there else f"jnp.abs({formula(offset)}) < 0.01"
    if term.head == "divide":
        test = test if is_exactly_there else f"(divisor == 0) & ({test})"
        bound |= {"a": term[0], "divisor": term[1]}
        elsewhere = "a / jnp.where(at_limit, 1, divisor)"
    else:
        aside = f"jnp.where(at_limit, {formula(point + sympy.Rational(1, 2))}, x)"
        safe = terms.filled(f"at_limit = {test}; safe = {aside}; safe", **bound)
        bound["rest"], elsewhere = term.replacing({symbolic.variable.key: safe}), "rest"
    whole = f"at_limit = {test}; jnp.where(at_limit, {series}, {elsewhere})"
    is_number = coefficients[0].is_number
    return terms.filled(whole, **bound), f"The limit is {coefficients[0]}." if is_number else ""


def _edits(context: Context) -> Iterator[Candidate]:
    fault = context.fault
    ops = fault.onward[:4] + (fault.upstream[:1] if fault.cause == "singular_derivative" else [])
    for place in context.places(ops):
        for new, detail in _with_limits(place.term, fault.is_differentiated):
            yield editing.edited({_whole(context, place): new})._replace(detail=detail)


def _whole(context: Context, place: Place) -> Place:
    """If a `where` gives the point a constant already, it is replaced too: that has no slope."""
    where = context.fault.evidence.where()
    for outer in context.places([where] if where else []):
        branches = [outer.term.arguments.get(key) for key in (1, 2)]
        if outer.term.head == "where" and {
            x and (x.head == "number" or x.key) for x in branches
        } == {True, place.term.key}:
            return outer
    return place


LIMIT = Rule(
    name="limit",
    explanation="If a 0 / 0 has a limit, that is the right value, and it need not be 0.",
    is_exact=True,
    fits=lambda fault: fault.cause in ("pole", "masked_gradient"),
    is_advised=_may_have_a_limit,
    forms=(
        Form(
            "x / jnp.expm1(x)",
            "jnp.where(x == 0, 1, x / jnp.where(x == 0, 1, jnp.expm1(x)))",
            under_grad=False,
            x=[0, 1],
        ),
        Form(
            "x / jnp.expm1(x)",
            "jnp.where(x == 0, 1 - x / 2, x / jnp.where(x == 0, 1, jnp.expm1(x)))",
            under_grad=True,
            x=[0, 1],
        ),
    ),
    edits=_edits,
)

_NEARLY = "jnp.sqrt(jnp.where(squares == 0, 1e-12, squares))"
BESIDE_ZERO = Rule(
    name="beside-zero",
    explanation="A length of exactly 0 becomes 1e-6, where the step has reached its limit.",
    is_exact=True,
    fits=lambda fault: fault.cause in ("pole", "singular_derivative", "masked_gradient"),
    is_advised=never,
    looks_at=lambda fault: [
        x for x in (*fault.origin, *fault.upstream) if x.name in ("sqrt", "pow")
    ],
    forms=(
        Form(
            "jnp.sqrt(squares)",
            _NEARLY,
            squares="jnp.sum(x**2, -1, keepdims=True)",
            x=[[0, 0], [3, 4]],
            then="(lambda n: jnp.sin(n) * (x / n))",
        ),
        Form(
            "jnp.linalg.norm(x, axis=axis, keepdims=keep)",
            f"squares = jnp.sum(x**2, axis=axis, keepdims=keep); {_NEARLY}",
            x=[[0, 0], [3, 4]],
            axis=1,
            keep=True,
            then="(lambda n: jnp.sin(n) * (x / n))",
        ),
    ),
    needs_limit=True,
)
