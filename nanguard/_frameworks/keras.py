"""Keras 3, whose steps pass a model's variables in and out as plain lists."""

import collections
import inspect
import re
from collections.abc import Mapping
from typing import Any

from nanguard._arrays import naming
from nanguard._errors import Inputs
from nanguard._frameworks.adapter import Adapter, Named

_LISTS = {
    "train_step": ("trainable", "non_trainable", "optimizer", "metrics"),
    "test_step": ("trainable", "non_trainable", "metrics"),
}
_IN_STATE = re.compile(r"(state|return\[1\])\[(\d+)\]\[(\d+)\]")


class Keras(Adapter):
    """A model's `train_step` or `test_step`: from `(state, data)` to `(logs, state)`."""

    def call_and_name(self, function: Any, given: Inputs, traced: Inputs) -> Named:
        result, names = function(*given[0], **given[1]), _variables(function)

        def renamed(path: str) -> str:
            found = _IN_STATE.fullmatch(path)
            name = found and names.get((int(found[2]), int(found[3])))
            return f"{found[1]}{name[0]}" if found and name else path

        inputs = [renamed(path) for path, _ in naming.argument_leaves(function, *traced)]
        return result, inputs, [renamed(path) for path, _ in naming.named_leaves("return", result)]

    def put_back(self, function: Any, inputs: Mapping[str, Any]) -> None:
        """`fit` empties the variables while it runs, and would refill them with donated arrays."""
        for name, variable in _variables(function).values():
            if f"state{name}" in inputs:
                variable.assign(inputs[f"state{name}"])
        function.__self__._jax_state_synced = True


def is_step(fn: Any) -> bool:
    if not (inspect.ismethod(fn) and fn.__name__ in _LISTS):
        return False
    return any(cls.__module__.startswith("keras.src.") for cls in type(fn.__self__).__mro__)


def _variables(step: Any) -> dict[tuple[int, int], tuple[str, Any]]:
    """Each variable and the end of its leaf's path, by its place in the state."""
    model, found = step.__self__, {}
    for i, kind in enumerate(_LISTS[step.__name__]):
        is_own = kind != "optimizer"
        variables = getattr(model, f"{kind}_variables") if is_own else model.optimizer.variables
        counts = collections.Counter(variable.path for variable in variables)
        for j, variable in enumerate(variables):
            key = variable.path if counts[variable.path] == 1 else f"{variable.path} {j}"
            found[i, j] = f".{kind}[{key!r}]", variable
    return found
