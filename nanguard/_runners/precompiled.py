"""A step that was compiled ahead of time, as a function that can be both called and traced."""

import inspect
from collections.abc import Callable
from typing import Any

from nanguard._arrays import naming
from nanguard._compat import jits
from nanguard._errors import Inputs
from nanguard._trouble import Contained


class Precompiled:
    """A step that was compiled ahead of time. Tracing it traces the jit that it came from."""

    def __init__(
        self, compiled: Any, jitted: Any, with_statics: Callable[[Inputs], Inputs], is_pure: bool
    ) -> None:
        self._compiled, self._jitted, self._with_statics = compiled, jitted, with_statics
        self.__qualname__ = naming.name_of(jitted)
        # Whether running it again changes nothing: no framework's objects, no Refs, no prints.
        self.is_pure = is_pure
        with Contained(expected=ValueError):  # without a signature, leaves are named `args[0]`
            self.__signature__ = _without_statics(inspect.signature(jitted), with_statics)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if jits.is_top_level():
            return self._compiled(*args, **kwargs)
        args, kwargs = self._with_statics((args, kwargs))
        return self._jitted(*args, **kwargs)


def _without_statics(
    signature: inspect.Signature, with_statics: Callable[[Inputs], Inputs]
) -> inspect.Signature:
    parameters, marker = list(signature.parameters.values()), object()
    placed = with_statics(((marker,) * len(parameters), {}))[0]
    kept = [p for p, x in zip(parameters, placed, strict=False) if x is marker]
    return signature.replace(parameters=kept)
