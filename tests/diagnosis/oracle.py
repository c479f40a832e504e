"""Checks every claim of a report against an evaluation that shares no code with nanguard."""

import dataclasses
import inspect
import itertools
import os
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
CALLS |= dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "eval_jaxpr"), "call_jaxpr")
CLOSED = ("shard_map", "pallas_call")

NUMPY = {
    **{name: getattr(np, name) for name in "add exp expm1 log log1p sqrt square sinh cosh".split()},  # noqa: SIM905
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "acos": np.arccos,
    "asin": np.arcsin,
    "atanh": np.arctanh,
    "convert_element_type": np.positive,
}


@dataclasses.dataclass
class Application:
    primitive: str
    params: dict
    lines: set
    iterations: tuple
    operands: list
    results: list


def record(closed, arguments, log, lines=frozenset(), iterations=()):
    """Evaluate a jaxpr with Python loops, and log each primitive with its arrays."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values |= zip(jaxpr.invars, arguments, strict=True)

    def read(var):
        return var.val if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
        own = lines | {(os.path.basename(f.file_name), f.line_num) for f in frames}
        results = apply(eqn, list(map(read, eqn.invars)), log, own, iterations)
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def apply(eqn, operands, log, lines, iterations):
    name, params = eqn.primitive.name, eqn.params

    def inner(jaxpr, arguments, *iteration):
        return record(jaxpr, arguments, log, lines, iterations + iteration)

    if CALLS.get(name) in params:
        return inner(params[CALLS[name]], operands)
    if name == "cond" and "branches_platforms" not in params:
        return inner(params["branches"][int(operands[0])], operands[1:])
    if name == "custom_linear_solve":
        sizes = params["const_lengths"]
        consts = operands[sizes.matvec + sizes.vecmat :][: sizes.solve]
        return inner(params["jaxprs"].solve, consts + operands[sum(sizes) :])
    if name in ("scan", "while"):
        carries = []
        results = (scan if name == "scan" else while_loop)(params, operands, inner, carries)
        seen = itertools.chain(results, *carries)
        arrays = [np.asarray(x) for x in seen if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]
        log.append(Application(name, {"carries": carries}, lines, iterations, [], arrays))
        return results
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    results = list(results) if eqn.primitive.multiple_results else [results]
    if not any(jnp.issubdtype(v.aval.dtype, jax.dtypes.extended) for v in eqn.invars + eqn.outvars):
        arrays = [np.asarray(x, v.aval.dtype) for x, v in zip(operands, eqn.invars, strict=True)]
        log.append(
            Application(name, params, lines, iterations, arrays, [*map(np.asarray, results)])
        )
    return results


def scan(params, operands, inner, carries):
    if "ft_in" in params:
        held, carried = map(len, params["ft_in"].unpack()[:2])
    else:
        held, carried = params["num_consts"], params["num_carry"]
    consts, carry, rows = operands[:held], operands[held:][:carried], {}
    for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
        carries.append(carry)
        slices = [jnp.asarray(x)[i] for x in operands[held + carried :]]
        results = inner(params["jaxpr"], consts + carry + slices, i)
        carry, rows[i] = results[:carried], results[carried:]
    carries.append(carry)
    return carry + [jnp.stack(column) for column in zip(*map(rows.get, sorted(rows)), strict=True)]


def while_loop(params, operands, inner, carries):
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry, i = operands[second:], 0
    while np.any(active := inner(params["cond_jaxpr"], operands[:first] + carry, i - 1)[0]):
        carries.append(carry)
        new = inner(params["body_jaxpr"], operands[first:second] + carry, i)
        carry = (
            [
                jnp.where(active, jnp.asarray(x).T, jnp.asarray(y).T).T
                for x, y in zip(new, carry, strict=True)
            ]
            if np.ndim(active)
            else new
        )
        i += 1
    carries.append(carry)
    return carry


def wide(x):
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def same(a, b):
    return np.allclose(complex(a), complex(b), rtol=1e-2, atol=1e-6, equal_nan=True)


def holds(array, kind):
    return (np.isnan if kind == "nan" else np.isinf)(wide(array)).any()


def counts_match(summary, array):
    x = wide(array)
    counts = np.isnan(x).sum(), (np.isinf(x) & ~np.isnan(x)).sum(), np.isfinite(x).sum()
    claimed = summary.nan, summary.posinf + summary.neginf, summary.finite
    return (summary.shape, summary.dtype, claimed) == (x.shape, str(array.dtype), counts)


def check(report, fn, *args):
    """Assert that the report about `jax.jit(fn)(*args)` is true."""
    origin = report.origin
    assert origin is not None, report.reason
    results = [
        x for x in jax.tree.leaves(jax.jit(fn)(*args)) if jnp.issubdtype(x.dtype, jnp.inexact)
    ]
    for summary in report.arrays if not report.context else ():
        assert any(counts_match(summary, x) for x in results), summary
    if origin.input is not None:
        leaves = [x for x in jax.tree.leaves(args) if np.shape(x) == origin.result.shape]
        assert any(
            counts_match(origin.result, x) and same(x[origin.index], origin.value) for x in leaves
        )
        assert report.cause in ("bad_input", "masked_gradient")
    else:
        check_element(report)
    log = []
    record(jax.make_jaxpr(fn)(*args), jax.tree.leaves(args), log)
    if report.verdict == "compiled_only":
        assert report.cause == "rounding" or "at its limit" in report.hint
        assert not any(holds(x, origin.kind) for step in log for x in step.results)
    elif not any(step.primitive in CLOSED for step in log):
        if origin.input is None:
            check_cause(report, find_origin(origin, log), log)
        check_trail(report, log)
        check_sentences(report, Run(fn, args, log))


def check_element(report):
    """The operands that the report gives, put through numpy, give its result and its kind."""
    origin = report.origin
    if report.cause == "integer_overflow":
        return
    assert holds(complex(origin.value), origin.kind)
    if origin.primitive in NUMPY and "complex" not in origin.result.dtype:
        with np.errstate(all="ignore"):
            result = NUMPY[origin.primitive](*map(np.float64, origin.values))
            assert same(np.asarray(result).astype(jnp.dtype(origin.result.dtype)), origin.value)


def at(log, file, line, primitive=None):
    place = os.path.basename(file), line
    return [x for x in log if place in x.lines and primitive in (None, x.primitive)]


def find_origin(origin, log):
    for step in at(log, origin.file, origin.line, origin.primitive):
        result = next((x for x in step.results if counts_match(origin.result, x)), None)
        if step.iterations != origin.iterations or result is None:
            continue
        given = [
            np.broadcast_to(x, result.shape)[origin.index] for x in step.operands if origin.values
        ]
        if same(result[origin.index], origin.value) and all(map(same, given, origin.values)):
            assert all(map(counts_match, origin.operands, step.operands)) or "bool" in str(
                origin.operands
            )
            assert origin.inside is None or step in at(log, origin.inside.file, origin.inside.line)
            return step
    raise AssertionError(f"No operation does what the origin says: {origin}")


def check_cause(report, step, log):
    origin, cause = report.origin, report.cause
    values, first = [complex(x) for x in origin.values], wide(step.operands[0])
    is_finite = (
        np.isfinite(values).all()
        if values
        else all(np.isfinite(wide(x)).all() for x in step.operands)
    )
    function = NUMPY.get(step.primitive)
    if step.primitive == "integer_pow":
        function = lambda x: x ** step.params["y"]  # noqa: E731
    with np.errstate(all="ignore"):
        true = function(*map(np.clongdouble, values)) if function else None
    if cause == "outside_domain":
        assert is_finite and (true is None or (np.isfinite(true) and true.imag != 0))
    elif cause == "pole":
        assert is_finite and (true is None or not np.isfinite(true))
    elif cause in ("overflow", "divergence"):
        assert is_finite or not values
        assert 0 not in values
        assert true is None or abs(true) > float(jnp.finfo(origin.result.dtype).max)
    elif cause == "integer_overflow":
        limits = np.iinfo(origin.result.dtype)
        assert true is None or not limits.min <= true.real <= limits.max
    elif cause == "mask":
        assert origin.kind == "nan" and any(holds(x, "inf") for x in step.operands)
    elif cause in ("bad_constant", "library_gave_up"):
        assert any(holds(x, origin.kind) for x in step.operands)
        assert cause == "bad_constant" or origin.stack[-1].file != origin.file
    elif cause == "empty_reduction":
        assert origin.kind == "inf"
        assert any(re.search("m(ax|in)$", x.primitive) for x in at(log, origin.file, origin.line))
    elif cause == "index_out_of_range":
        assert step.operands[1].min() < 0 or step.operands[1].max() >= min(first.shape)
    elif cause == "singular_matrix":
        is_cholesky = step.primitive == "cholesky"
        sizes = np.linalg.eigvalsh(first) if is_cholesky else np.abs(np.diagonal(first, 0, -2, -1))
        assert sizes.min() <= 1e-5 * sizes.max()
    elif cause == "masked_gradient":
        file, line = re.search(r"`where` at (\S+):(\d+)", report.hint).groups()
        assert any((x.results[0] == 0).any() for x in at(log, file, int(line), "select_n"))
    else:
        assert cause == "singular_derivative"
        assert is_finite and (true is None or not abs(true) < jnp.finfo(origin.result.dtype).max)


def check_trail(report, log):
    kind = report.origin.kind
    for claim in report.trail:
        steps = at(log, claim.file, claim.line, claim.primitive)
        if claim.primitive in ("scan", "while", "cond"):
            assert claim.kind == kind or claim.kind == "inf", "a loop is said to make NaN"
            kind = claim.kind
            continue
        steps = [x for x in steps if any(holds(result, claim.kind) for result in x.results)]
        assert steps, claim
        if (kind, claim.kind) == ("inf", "nan"):
            assert not re.search("m(ax|in)$", claim.primitive), "a choice is said to make NaN"
            assert any(holds(operand, "inf") for x in steps for operand in x.operands), claim
        kind = claim.kind


@dataclasses.dataclass
class Run:
    fn: object
    args: tuple
    log: list

    def argument(self, path):
        """By a path such as `batch['x']`, which is also an expression."""
        return eval(path, {}, inspect.signature(self.fn).bind(*self.args).arguments)

    def log_with(self, leaf, new):
        args, log = jax.tree.map(lambda x: new if x is leaf else x, self.args), []
        record(jax.make_jaxpr(self.fn)(*args), jax.tree.leaves(args), log)
        return log


def check_sentences(report, run):
    """The hint is made of facts, each of which holds, and of advice that claims nothing."""
    words = (x if isinstance(x, str) else x[0] for x in report._facts)
    assert " ".join(words).split() == report.hint.split()
    for item in report._facts:
        if isinstance(item, str):
            assert not re.search(r"\.py:\d", item), f"advice names a line: {item}"
            continue
        sentence, kind, claims = item
        claims = types.SimpleNamespace(**claims)
        for file, line in re.findall(r" (?:at|from) (\S+\.py):(\d+)", sentence)[:1]:
            assert (file, int(line)) == (os.path.basename(claims.file), claims.line), item
        if shown := re.search(r": [^=:]* = (\S+)\.$", sentence):
            assert close({"False": 0, "True": 1}.get(shown[1], shown[1]), claims.result), item
        assert FACTS[kind](claims, report, run), item


def close(a, b):
    a = float(a) if isinstance(a, str) else a
    return np.isclose(wide(a), b, rtol=1e-3, atol=0, equal_nan=True)


def steps_of(claims, run):
    return at(run.log, claims.file, claims.line, claims.primitive)


def elements(claims, run):
    """The operands of each element for which the claimed line computes the claimed result."""
    for step in steps_of(claims, run):
        for result in step.results:
            is_it = close(result, claims.result)
            given = [
                np.broadcast_to(wide(x), result.shape) for x in step.operands if claims.operands
            ]
            for operand, claimed in zip(given, claims.operands, strict=True):
                is_it &= close(operand, claimed)
            if is_it.any():
                yield step, [x[is_it][0] for x in given]


def computed(test=lambda step, operands, result: True):
    return lambda c, report, run: any(test(*found, c.result) for found in elements(c, run))


def is_near_a_limit(step, operands, result):
    limits = {"tanh": (-1, 1), "erf": (-1, 1), "cos": (-1, 1), "erfc": (0, 2)}
    return operands[0] != 0 and any(
        abs(result - x) < 0.01 for x in limits.get(step.primitive, (0, 1))
    )


def lost_a_term(step, operands, result):
    if step.primitive not in ("add", "sub"):
        return is_near_a_limit(step, operands, result)
    return abs(result) == max(map(abs, operands))


def in_argument(claims, report, run):
    return close(np.asarray(run.argument(claims.path))[claims.index], claims.value)


def is_outlier(claims, report, run):
    sizes = np.abs(wide(run.argument(claims.path)))
    is_usual = (sizes <= claims.usual * 1.01).mean() >= 0.5
    return in_argument(claims, report, run) and is_usual and abs(claims.value) > 100 * claims.usual


def is_read(claims, report, run):
    steps = at(run.log, claims.file, claims.line)
    return any(close(x, claims.value).any() for step in steps for x in step.operands + step.results)


def is_captured(claims, report, run):
    arrays = (x for step in run.log for x in step.operands if x.ndim == len(claims.index))
    inside = (x for x in arrays if all(np.less(claims.index, x.shape)))
    return any(close(x[claims.index], claims.value) for x in inside)


def has_eigenvalues(claims, report, run):
    found = (np.linalg.eigvalsh(wide(x.operands[0])) for x in steps_of(claims, run))
    tolerance = 1e-4 * abs(claims.high)
    ends = claims.low, claims.high
    return any((abs(x[..., [0, -1]] - ends).max(-1) <= tolerance).any() for x in found)


def is_in_call(claims, report, run):
    operands = [x for step in at(run.log, claims.file, claims.line) for x in step.operands]
    names = {f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in operands}
    is_given = (
        x in names if isinstance(x, str) else any(close(y, x).any() for y in operands)
        for x in claims.given
    )
    return claims.name in [frame.function for frame in report.origin.stack] and all(is_given)


def carried_sizes(log, file, line):
    """For each float leaf of each loop on that line, its size after each count of iterations."""
    for step in at(log, file, line):
        for leaf in zip(*step.params.get("carries", ()), strict=True):
            if jnp.issubdtype(jnp.result_type(leaf[0]), jnp.inexact):
                yield np.array([np.abs(wide(x)).max(initial=0) for x in leaf])


def is_unstable(claims, report, run):
    first, middle, last = claims.counts
    for sizes in carried_sizes(run.log, claims.file, claims.line):
        if last < len(sizes) and np.allclose(sizes[[first, last]], claims.sizes, rtol=0.05):
            rate = (sizes[last] / sizes[middle]) ** (1 / (last - middle))
            return (
                np.isclose(np.log(rate), np.log(claims.rate), rtol=0.1)
                and report.rate == claims.rate
            )
    return False


def when_halved(claims, report, run):
    (loop,) = (x[2] for x in report._facts if x[1] == "unstable")
    leaf, (_, middle, last) = run.argument(claims.path), loop["counts"]
    for sizes in carried_sizes(run.log_with(leaf, leaf * 0.5), loop["file"], loop["line"]):
        if hasattr(claims, "largest") and close(sizes[: last + 1].max(), claims.largest):
            return True
        rate = (sizes[last] / sizes[middle]) ** (1 / (last - middle))
        if hasattr(claims, "rate") and np.isclose(np.log(rate), np.log(claims.rate), rtol=0.2):
            return True
    return False


def was_tried(words):
    return lambda c, report, run: any(words in x.change and x.finite for x in report.what_ifs)


def exists(claims, report, run):
    return bool(steps_of(claims, run))


FACTS = {
    "origin": lambda *_: True,  # it restates the origin and the cause, which `check` has tested
    "written": lambda c, report, run: report.cause in ("bad_constant", "library_gave_up"),
    "exact": computed(),
    "sum of zeros": computed(
        lambda step, *_: (abs(wide(step.operands[0])).sum(tuple(step.params["axes"])) == 0).any()
    ),
    "empty sum": computed(lambda step, operands, result: step.operands[0].size == 0),
    "underflow": computed(lambda step, operands, result: result == 0 and 0 not in operands),
    "difference": computed(
        lambda step, xs, result: 0 not in xs and abs(result) < 0.03 * abs(xs[0])
    ),
    "negative": computed(lambda step, operands, result: np.real(result) < 0),
    "rounded": computed(lost_a_term),
    "saturated": computed(is_near_a_limit),
    "wrap": lambda c, report, run: computed()(c, report, run) and abs(c.true - c.result) >= 128,
    "argument": in_argument,
    "outlier": is_outlier,
    "constant": is_read,
    "captured": is_captured,
    "derivative": exists,
    "discards": lambda c, report, run: any((x.results[0] == 0).any() for x in steps_of(c, run)),
    "reaches": lambda c, report, run: any(
        holds(x, "inf") for y in steps_of(c, run) for x in y.operands
    ),
    "index": lambda c, report, run: (
        c.size in report.origin.operands[0].shape and not 0 <= c.value < c.size
    ),
    "eigenvalues": has_eigenvalues,
    "call": is_in_call,
    "leap": lambda c, report, run: any(
        close(abs(wide(x)), c.size).any() for y in steps_of(c, run) for x in y.results
    ),
    "unstable": is_unstable,
    "halved": when_halved,
    "float32": was_tried("float32"),
    "precision": was_tried("precision"),
}
