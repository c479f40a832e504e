"""A hint is a list of sentences. One that states something is a `Fact`; advice is a plain string.

A fact holds its claims as data, so that the tests' oracle can check each against an evaluation of
its own. The oracle refuses a kind that it does not know, and advice that names a line.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from nanguard._diagnosis.explain.lineage import Element, ElementOp
from nanguard._program.ir import Const, Op
from nanguard._render import text
from nanguard.report import Frame


class Fact(NamedTuple):
    sentence: str
    kind: str
    claims: Mapping[str, Any]


Sentence = Fact | str


def fact(kind: str, sentence: str, at: Op | Const | ElementOp | None = None, **claims: Any) -> Fact:
    """What it is `at` adds the claims `file` and `line`; `primitive`; `operands` and `result`."""
    if isinstance(at, ElementOp):
        claims |= {"operands": [x.value for x in at.inputs], "result": at.element.value}
        at = at.op
    if at is not None:
        frame = at.site.user_frame or Frame()
        claims |= {"file": frame.file, "line": frame.line, "primitive": getattr(at, "name", None)}
    return Fact(sentence, kind, claims)


def in_argument(sentence: str, path: str, element: Element) -> Fact:
    return fact("argument", sentence, path=path, index=element.index, value=element.value)


def in_words(sentences: Iterable[Sentence]) -> str:
    return " ".join(" ".join(x if isinstance(x, str) else x.sentence for x in sentences).split())


def as_data(sentences: Iterable[Sentence]) -> tuple[Any, ...]:
    """In plain tuples, since a report's pickle must not name a private class."""
    return tuple(x if isinstance(x, str) else tuple(x) for x in sentences)


def at_index(element: Element) -> str:
    return f" at {list(element.index)}" if element.index else ""


def equation(step: ElementOp) -> str:
    values = [x.value for x in step.inputs]
    shown = list(map(text.number, values))
    if len(set(shown)) < len(set(values)):  # they differ in a digit that would not be shown
        shown = [f"{value:.9g}" for value in values]
    operands = shown or list(map(text.type_name, step.operands))
    call = text.application(step.op.name, operands, infix=bool(shown))
    return f"{call} = {text.number(step.element.value)}"
