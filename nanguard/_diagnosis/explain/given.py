"""The hints for a NaN or Inf that no arithmetic made: an argument's, a constant, or a library's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._arrays import naming
from nanguard._diagnosis.explain import calls, captured, describe, facts
from nanguard._diagnosis.explain.evidence import Evidence
from nanguard._diagnosis.explain.facts import Fact, Sentence, fact
from nanguard._failure import Replay
from nanguard._program import idioms, source_lines
from nanguard._program.ir import Const, Var
from nanguard._render import text

_VARIANCES = ("var", "std", "nanvar", "nanstd")


def bad_input(evidence: Evidence) -> Iterator[Sentence]:
    path, passed = evidence.input_path or "", evidence.as_passed
    claims = {"path": path, "index": evidence.birth.index, "value": passed}
    if evidence.kind == "inf" and np.isfinite(passed):
        sentence = f"""You passed {text.number(passed)}, which became Inf when JAX cast {path} to
            {evidence.dtype}."""
        yield fact("argument", sentence, **claims)
        yield "Scale or replace such values first, or set `jax_enable_x64`."
        return
    yield fact("argument", "The fault is older than this call.", **claims)
    is_batch = naming.prefixes(path)[0] in evidence.replay.roles.batch
    if _is_in_a_librarys_class(evidence.replay, path) or not (
        is_batch or _is_users(evidence.replay)
    ):
        yield f"Look at what {path} was made or started from."
    else:
        source = "the data loader" if is_batch else "a restored checkpoint"
        yield f"Look at what produced {path}: perhaps {source}, or a call that was not watched."


def _is_users(replay: Replay) -> bool:
    return not source_lines.is_installed_file(naming.globals_of(replay.fn).get("__file__") or "")


def _is_in_a_librarys_class(replay: Replay, path: str) -> bool:
    def is_librarys(node: Any) -> bool:
        return not hasattr(node, "dtype") and source_lines.is_librarys_class(type(node))

    leaf = dict(replay.inputs)[path]
    nodes = filter(is_librarys, jax.tree.leaves(replay.arguments, is_leaf=is_librarys))
    return any(x is leaf for node in nodes for x in naming.flatten(node)[0])


def bad_constant(evidence: Evidence) -> Iterator[Sentence]:
    element = evidence.constant()
    if element is None:
        value = text.KINDS[evidence.kind]
        yield fact("written", f"This {value} is a constant, not the result of arithmetic.")
    elif isinstance(const := element.atom, Const) and const.aval.shape:
        name = (
            captured.name_of(const, evidence.replay.fn) or f"of type {text.type_name(const.aval)}"
        )
        count = int((~np.isfinite(np.asarray(const.value))).sum())
        sentence = f"""The captured array {name} holds {text.number(element.value)} at
            {list(element.index)} ({count} of its {const.aval.size} elements are not finite)."""
        yield fact("captured", sentence, index=element.index, value=element.value)
        yield "Look at where it is built."
    else:
        yield from _source(evidence)


def mask(evidence: Evidence) -> Iterator[Sentence]:
    yield from _source(evidence)
    how = {"sub": ": inf - inf", "mul": ": 0 * inf"}.get(evidence.op.name, "")
    yield fact("origin", f"{'It' if evidence.constant() else 'An Inf'} became NaN here{how}.")
    if any(code.co_name.endswith("softmax") for code, _ in evidence.op.site.library_calls):
        yield "A row that is masked throughout does that."


def _source(evidence: Evidence) -> Iterator[Sentence]:
    """Where the bad operand is from. JAX does not say if it has rounded a constant to Inf."""
    if (element := evidence.constant()) is None:
        return
    value = text.KINDS[str(element.value)] if np.isrealobj(element.value) else "Inf"
    if isinstance(source := element.atom, Var):
        path = evidence.path_of(source)
        sentence = f"The {value} came in with the argument {path}{facts.at_index(element)}."
        yield facts.in_argument(sentence, path, element)
    elif source.aval.shape or value == "NaN" or idioms.is_spelt_out(source):
        yield _constant(
            f"The {value} is a constant at {describe.place(source)}.", source, element.value
        )
    else:
        dtype, largest = source.aval.dtype, float(jnp.finfo(source.aval.dtype).max)
        sentence = f"""The constant at {describe.place(source)} is {value} in {dtype}, as is any
            beyond {largest:.3g}."""
        yield _constant(sentence, source, element.value)


def _constant(sentence: str, const: Const, value: Any) -> Fact:
    return fact("constant", sentence, const, value=value)


def empty_reduction(evidence: Evidence) -> Iterator[Sentence]:
    yield "A max or min over no elements is infinite."
    if evidence.op.name.startswith("reduce_window"):
        yield fact("origin", "This window holds only padding:")
        yield "pad by less than the window's size."
    else:
        yield fact("origin", "Here a segment or a mask selects none.")


def library_gave_up(evidence: Evidence) -> Iterator[Sentence]:
    test, name = evidence.condition(), calls.public_name(evidence.op) or "The library"
    if (inside := evidence.op.site.inside) and not source_lines.is_jax_file(inside.file):
        name = Path(text.library_place(inside)).parts[0].partition(".")[0]
    yield calls.in_words(evidence) or ""
    writes = f"{name} writes this {text.KINDS[evidence.kind]} itself"
    if test is None:
        yield fact("written", f"{writes}, as padding or to mean that it failed.")
        yield "Look at the status that it returns."
    elif name in _VARIANCES and test.op.record.family == "ordering":
        yield fact("exact", f"{writes}, because it has no more elements than `ddof`.", test)
    else:
        frame = test.op.site.inside
        line = f", in `{frame.source}`" if frame and frame.source else ""
        comparison, _, outcome = facts.equation(test).rpartition(" = ")
        yield fact("exact", f"{writes}, because {comparison} is {outcome.lower()}{line}.", test)
