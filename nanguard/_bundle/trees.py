"""The structure of a call's arguments as JSON, without pickle.

Reading imports nothing and calls nothing that the bundle names. Named tuples and dataclasses come
back as themselves if their classes are loaded already. Code, such as an optimiser, cannot be
saved; its name can, and is looked up among the globals of the function being replayed.
"""

import collections
import dataclasses
import enum
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from nanguard._errors import BundleError

Node = dict[str, Any]

_LIBRARIES = ("jax.nn", "jax.numpy", "equinox.nn._mlp")  # where activation functions live
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
ASK_FOR_LIKE = (
    "Pass --like module:function (like= in Python): a function that returns example arguments."
)


@dataclasses.dataclass(frozen=True)
class NotSaved:
    """Stands for an object that a bundle cannot hold. It objects only if it is used."""

    description: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BundleError(f"The step uses {self.description}, which was not saved. {ASK_FOR_LIKE}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("shape", "dtype", "aval", "sharding"):
            raise AttributeError(name)
        return self()


@dataclasses.dataclass
class Writer:
    """Describes a pytree as JSON. Each array goes to `add_array`, which gives its number."""

    add_array: Callable[[Any], int]
    names: Mapping[str, Any]  # the globals of the step's module

    def node(self, x: Any) -> Node:
        if x is None or type(x) in (bool, int, str):
            return {"value": x}
        if isinstance(x, jax.Ref):
            return {"ref": self.add_array(x[...])}
        if isinstance(x, jax.Array | float | complex) or _is_numpy_number(x):
            return {"array": self.add_array(x)}
        if type(x) in (list, tuple):
            return {type(x).__name__: [self.node(item) for item in x]}
        if isinstance(x, np.dtype) or isinstance(getattr(x, "dtype", None), np.dtype):
            return {"dtype": np.dtype(x).name} if isinstance(x, np.dtype | type) else self.code(x)
        if type(x) in (dict, collections.OrderedDict, collections.defaultdict):
            return {"dict": [[self.node(key), self.node(item)] for key, item in x.items()]}
        return self.named(x) or self.instance(x)

    def named(self, x: Any) -> Node | None:
        """An object with no arrays in it, by the name that the step's module gives it."""
        is_data = any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(x))
        if is_data or isinstance(x, enum.Enum) or not (callable(x) or _holds_code(x)):
            return None
        found = self.code(x)
        return found if "global" in found else None

    def instance(self, x: Any) -> Node:
        cls = {"module": type(x).__module__, "class": type(x).__qualname__}
        if isinstance(x, enum.Enum):
            return {**cls, "member": x.name}
        if isinstance(x, tuple) and hasattr(x, "_fields"):
            fields = dict(zip(x._fields, x, strict=True))
        elif dataclasses.is_dataclass(x) and not isinstance(x, type) and not _is_linen(x):
            fields = {f.name: getattr(x, f.name, None) for f in dataclasses.fields(x)}
        elif jax.tree_util.all_leaves([x]):
            return self.code(x)
        else:
            children = jax.tree.leaves_with_path(x, is_leaf=lambda node: node is not x)
            fields = {jax.tree_util.keystr(keys, simple=True): child for keys, child in children}
        return {**cls, "fields": {name: self.node(value) for name, value in fields.items()}}

    def code(self, x: Any) -> Node:
        node: Node = {"code": getattr(x, "__qualname__", None) or f"a {type(x).__qualname__}"}
        owner = getattr(x, "__self__", x)  # such as the model in `model.apply`
        for library, names in _namespaces(self.names).items():
            for name, value in names.items():
                if value is x or value is owner:
                    method = None if value is x else x.__name__
                    return node | {"library": library, "global": name, "method": method}
        return node


@dataclasses.dataclass
class Reader:
    """With `names`, the result is for a replay, and a class that cannot be rebuilt is refused."""

    get_array: Callable[[int], Any]
    names: Mapping[str, Any] | None = None

    def value(self, node: Node) -> Any:
        match node:
            case {"value": value}:
                return value
            case {"array": index}:
                return self.get_array(index)
            case {"ref": index}:
                return jax.new_ref(self.get_array(index))
            case {"dtype": str(name)}:
                return jnp.dtype(name)
            case {"list": items} | {"tuple": items}:
                return _SEQUENCES[next(iter(node))](map(self.value, items))
            case {"dict": pairs}:
                return {self.value(key): self.value(item) for key, item in pairs}
            case {"code": _}:
                return self.code(node)
        return self.instance(node)

    def code(self, node: Node) -> Any:
        names = {} if self.names is None else _namespaces(self.names).get(node.get("library"), {})
        if node.get("global") not in names:
            return NotSaved(node["code"])
        owner = names[node["global"]]
        return getattr(owner, node["method"]) if node["method"] else owner

    def instance(self, node: Node) -> Any:
        cls = self.loaded_class(node["module"], node["class"])
        if "member" in node:
            is_enum = isinstance(cls, enum.EnumType)
            return cls[node["member"]] if is_enum else NotSaved(f"a {node['class']}")
        fields = {name: self.value(child) for name, child in node["fields"].items()}
        if cls and issubclass(cls, tuple) and getattr(cls, "_fields", None) == tuple(fields):
            return tuple.__new__(cls, fields.values())
        if dataclasses.is_dataclass(cls) and list(fields) == [
            field.name for field in dataclasses.fields(cls)
        ]:
            instance = object.__new__(cls)  # type: ignore[arg-type]
            for name, value in fields.items():
                object.__setattr__(instance, name, value)
            return instance
        if self.names is not None and node["class"] != "FrozenDict":
            raise BundleError(f"The saved {node['class']} cannot be rebuilt. {ASK_FOR_LIKE}")
        return fields

    def loaded_class(self, module: str, qualified_name: str) -> Any:
        """The step's own module comes first: it was often `__main__` when the bundle was made."""
        outer, *inner = qualified_name.split(".")
        for names in (self.names or {}, getattr(sys.modules.get(module), "__dict__", {})):
            found = names.get(outer)
            for name in inner:
                found = vars(found).get(name) if isinstance(found, type) else None
            if isinstance(found, type) and module in (found.__module__, "__main__"):
                return found
        own = (self.names or {}).get(outer)
        return own if isinstance(own, type) and not inner else None


def _namespaces(names: Mapping[str, Any]) -> dict[str | None, Mapping[str, Any]]:
    loaded = [(name, vars(sys.modules[name])) for name in _LIBRARIES if name in sys.modules]
    return dict([(None, names), *loaded])


def _is_numpy_number(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSUMm"


def _holds_code(x: Any) -> bool:
    return any(callable(leaf) for leaf in jax.tree.leaves(x))


def _is_linen(x: Any) -> bool:
    """A Linen module is a dataclass with more state than its fields."""
    return any(cls.__module__ == "flax.linen.module" for cls in type(x).__mro__)
