"""What a compiled program launches on one device, and how long that should take."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

# A roofline: a kernel takes its launch, and then the longer of its traffic and its arithmetic.
_BYTES_PER_SECOND, _FLOPS = 3.35e12, 8e14
_LAUNCH_SECONDS, _COLLECTIVE_SECONDS = 3e-6, 1e-5

_LAUNCHES_NOTHING = re.compile(r"Parameter|Constant|Tuple|GetTupleElement|Bitcast|AfterAll|\w+Done")
_COLLECTIVE = re.compile(r"(AllGather|AllReduce|AllToAll|ReduceScatter|CollectivePermute)(Start)?")
# For an operation that changes its first operand in place: which operand holds the new elements.
_UPDATE = {"DynamicUpdateSlice": 1, "Scatter": 2}


class Launch(NamedTuple):
    """In a "sync" the host waits for a value, to know what to launch next."""

    kind: Literal["kernel", "collective", "sync", "callback"]
    bytes: float = 0
    flops: float = 0

    @property
    def seconds(self) -> float:
        if self.kind == "collective":  # its transfer is taken to overlap with other work
            return _COLLECTIVE_SECONDS
        return _LAUNCH_SECONDS + max(self.bytes / _BYTES_PER_SECOND, self.flops / _FLOPS)


@dataclasses.dataclass(frozen=True)
class Costs:
    """Of one step, with its loops multiplied out. The memory is XLA's own figure."""

    launches: list[Launch]
    temporary_bytes: int
    aliased_bytes: int

    @classmethod
    def of(cls, compiled: Any) -> "Costs":
        (module,), memory = compiled.runtime_executable().hlo_modules(), compiled.memory_analysis()
        (entry,) = re.findall(r"^ENTRY %(\S+)", compiled.as_text(), re.MULTILINE)
        reader = _Reader({x.name: x for x in module.computations()})
        launches = reader.launches(reader.computations[entry])
        return cls(list(launches), memory.temp_size_in_bytes, memory.alias_size_in_bytes)

    def only(self, kind: str) -> list[Launch]:
        return [launch for launch in self.launches if launch.kind == kind]

    def figures(self) -> dict[str, float]:
        return {
            "estimated ms": 1e3 * sum(launch.seconds for launch in self.launches),
            "temporary GB": self.temporary_bytes / 1e9,
            "kernels": len(self.only("kernel")),
            "GB moved": sum(launch.bytes for launch in self.only("kernel")) / 1e9,
        }


class _Reader(NamedTuple):
    computations: dict[str, Any]

    def launches(self, computation: Any) -> Iterator[Launch]:
        for x in computation.instructions():
            if not _LAUNCHES_NOTHING.fullmatch(_opcode(x)):
                yield from self._launches_of(x)

    def _launches_of(self, x: Any) -> Iterator[Launch]:
        opcode, operand_bytes = _opcode(x), sum(_bytes(y.shape) for y in x.operands())
        if opcode == "While":
            trips = _backend_config(x).get("known_trip_count")
            body = list(self.launches(self._called(x, "body")[0]))
            yield from body * int(trips["n"]) if trips else [Launch("sync"), *body]
        elif opcode == "Conditional":
            branches = self._called(x, "(?:branch|true|false)_computations?")
            yield Launch("sync")
            yield from max((list(self.launches(branch)) for branch in branches), key=len)
        elif opcode == "Call":
            yield from self.launches(self._called(x, "to_apply")[0])
        elif opcode == "AsyncStart":
            yield from self._launches_of(x.async_wrapped_root())
        elif _COLLECTIVE.fullmatch(opcode):
            yield Launch("collective", operand_bytes)
        elif opcode == "Fusion":
            yield Launch("kernel", _traffic(self._called(x, "calls")[0]))
        elif re.search(r'custom_call_target="[^"]*callback', x.to_string()):
            yield Launch("callback")
        elif gemm := _backend_config(x).get("gemm_backend_config"):
            result, left = x.shape.tuple_shapes()[0], x.operands()[0].shape.dimensions()
            axes = gemm["dot_dimension_numbers"]["lhs_contracting_dimensions"]
            products = math.prod([*result.dimensions(), *(left[int(axis)] for axis in axes)])
            yield Launch("kernel", operand_bytes + _bytes(result), 2 * products)
        else:
            yield Launch("kernel", operand_bytes + _bytes(x.shape))

    def _called(self, x: Any, attribute: str) -> list[Any]:
        values = re.findall(rf" {attribute}=(\{{[^}}]*|[^,]*)", x.to_string())
        return [self.computations[name] for name in re.findall(r"%([\w.-]+)", " ".join(values))]


def _traffic(computation: Any) -> float:
    """The bytes that a fusion reads and writes."""
    fused = computation.instructions()
    read = sum(_read_of(x) for x in fused if _opcode(x) == "Parameter")
    in_place = [(x, x.operands()[_UPDATE[_opcode(x)]]) for x in fused if _opcode(x) in _UPDATE]
    untouched = sum(_bytes(x.shape) - _bytes(update.shape) for x, update in in_place)
    return read + max(0, _bytes(computation.root_instruction().shape) - untouched)


def _read_of(x: Any) -> float:
    total = 0.0
    for user in x.users():
        if _opcode(user) == "Bitcast" and user.users():
            total += _read_of(user)
        elif _opcode(user) in ("Slice", "DynamicSlice", "Gather"):
            total += _bytes(user.shape)
        elif _opcode(user) not in _UPDATE or user.operands()[0] != x:
            total += _bytes(x.shape)
    return min(total, _bytes(x.shape))


def _opcode(x: Any) -> str:
    return x.opcode.name.removeprefix("k")


def _bytes(shape: Any) -> int:
    if not shape.is_array():
        return sum(map(_bytes, shape.tuple_shapes())) if shape.is_tuple() else 0
    return math.prod(shape.dimensions()) * shape.numpy_dtype().itemsize


def _backend_config(x: Any) -> dict[str, Any]:
    text = x.to_string().partition("backend_config=")[2]
    return json.JSONDecoder().raw_decode(text)[0] if text.startswith("{") else {}
