"""Keras 3, whose steps pass a model's variables in and out as plain lists."""

import collections
import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from nanguard._arrays import naming
from nanguard._errors import Inputs
from nanguard._frameworks.adapter import Adapter, Named

_TRAINER = "keras.src.backend.jax.trainer"
_STEPS = ("train_step", "test_step")
# The lists in the state of `predict`, `evaluate` and `fit`, by how many there are.
_LISTS = {
    2: ("trainable", "non_trainable"),
    3: ("trainable", "non_trainable", "metrics"),
    4: ("trainable", "non_trainable", "optimizer", "metrics"),
}
_IN_STATE = re.compile(r"(state|return\[1\])\[(\d+)\]\[(\d+)\]")


class Keras(Adapter):
    """A step of a model, or several in a scan: from `(state, data)` to `(outputs, state)`."""

    def call_and_name(self, function: Any, given: Inputs, traced: Inputs) -> Named:
        result, model = function(*given[0], **given[1]), model_of(function)
        names = [list(_variables(model, kind)) for kind in _LISTS[len(result[1])]]

        def renamed(path: str) -> str:
            found = _IN_STATE.fullmatch(path)
            return f"{found[1]}{names[int(found[2])][int(found[3])]}" if found else path

        inputs = [renamed(path) for path, _ in naming.argument_leaves(function, *traced)]
        return result, inputs, [renamed(path) for path, _ in naming.named_leaves("return", result)]

    def put_back(self, function: Any, inputs: Mapping[str, Any]) -> None:
        """Keras empties the variables while it runs, and an exception may leave them so."""
        model = model_of(function)
        for kind in _LISTS[4]:
            for name, variable in _variables(model, kind).items():
                if f"state{name}" in inputs:
                    variable.assign(inputs[f"state{name}"])
        model._jax_state_synced = True


def model_of(fn: Any) -> Any:
    """The model whose step this is, or None. Keras keeps most of its steps in closures."""
    if inspect.ismethod(fn):
        return fn.__self__ if fn.__name__ in _STEPS and _is_model(fn.__self__) else None
    if not inspect.isfunction(fn) or fn.__globals__.get("__name__") != _TRAINER:
        return None
    for held in inspect.getclosurevars(fn).nonlocals.values():
        model = held if _is_model(held) else model_of(inspect.unwrap(held))
        if model is not None:
            return model
    return None


def _is_model(value: object) -> bool:
    return any(cls.__module__ == _TRAINER for cls in type(value).__mro__)


def _variables(model: Any, kind: str) -> dict[str, Any]:
    """By the end of each one's path, in their order in the state."""
    if kind == "optimizer":
        variables = getattr(getattr(model, "optimizer", None), "variables", [])
    else:
        variables = getattr(model, f"{kind}_variables")
    counts = collections.Counter(variable.path for variable in variables)
    keys = (x.path if counts[x.path] == 1 else f"{x.path} {i}" for i, x in enumerate(variables))
    return {f".{kind}[{key!r}]": x for key, x in zip(keys, variables, strict=True)}


def after_state_sync(settle: Callable[[], None]) -> None:
    """Keras refills a model before a callback sees it, and before each of its methods returns."""
    if trainer := sys.modules.get(_TRAINER):
        _wrap_state_sync(trainer, settle)


@functools.cache
def _wrap_state_sync(trainer: Any, settle: Callable[[], None]) -> None:
    cls = getattr(trainer, "Trainer", None) or trainer.JAXTrainer
    name = "state_sync" if hasattr(cls, "state_sync") else "jax_state_sync"

    @functools.wraps(refill := getattr(cls, name))
    def state_sync(model: Any) -> None:
        refill(model)
        settle()

    setattr(cls, name, state_sync)
