"""Puts a failed call into a crash bundle."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from nanguard import _settings
from nanguard._arrays import naming
from nanguard._arrays.predicates import read_refs
from nanguard._arrays.screening import undisturbed
from nanguard._bundle import archive, arrays, exported, trees
from nanguard._bundle.archive import Manifest
from nanguard._errors import BundleError, Stable
from nanguard._failure import Failure, Past, Replay
from nanguard._options import Options
from nanguard._program import boundaries, listing, probes
from nanguard._trouble import Contained
from nanguard.report import Report

_LONGEST_JAXPR = 16 << 20


def save(
    failure: Failure, past: Past, options: Options, report: Report, operands: Sequence[Any]
) -> str | None:
    """Return the bundle's path, or None. Whatever goes wrong here costs only the bundle."""
    if options.bundle_dir is not None:
        with Contained(f"wrote no bundle to {options.bundle_dir}"), undisturbed():
            manifest, blobs = _Contents(failure.recover, past.stable, options).collect(
                report, operands
            )
            return archive.write(str(options.bundle_dir), report.function, manifest, blobs)
    return None


@dataclasses.dataclass
class _Contents:
    """Gathers a bundle's parts. An array that several of them hold is stored once."""

    recover: Callable[[], Replay]
    stable: Callable[[], Stable] | None
    options: Options
    leaves: list[Any] = dataclasses.field(default_factory=list)
    positions: dict[int, int] = dataclasses.field(default_factory=dict)
    blobs: dict[str, Any] = dataclasses.field(default_factory=dict)

    def collect(self, report: Report, operands: Sequence[Any]) -> tuple[Manifest, dict[str, Any]]:
        """Each part that cannot be had is left out, with the reason."""
        manifest: Manifest = {
            "report": report.to_dict(),
            "exhibits": dict(report._exhibits),
            "x64": bool(jax.config.jax_enable_x64),  # type: ignore[attr-defined]
            "ignore": self.options.ignore,
            "allow_inf": self.options.allow_inf,
            "at": self.options.at,
            "missing": {},
            "arrays": [],
        }
        named_operands = [(f"operand[{i}]", x) for i, x in enumerate(operands)]
        parts = {
            "inputs": lambda: self.add_named(self.recover().inputs),
            "arguments": self.add_arguments,
            "operands": lambda: self.add_named(named_operands),
            "jaxpr": self.add_jaxpr,
            "program": self.add_program,
        }
        if self.stable is not None:  # last, so that it takes only the room that is left
            parts["stable"] = self.add_stable
        for part, add in parts.items():
            kept = len(self.leaves)
            with Contained() as adding:
                manifest[part] = add()  # type: ignore[literal-required]
            if adding.reason:
                manifest["missing"][part] = adding.reason
                del self.leaves[kept:]
                self.positions = {id(leaf): i for i, leaf in enumerate(self.leaves)}
        for position, leaf in enumerate(self.leaves):
            record, self.blobs[f"arrays/{position}"] = arrays.encode(leaf)
            manifest["arrays"].append(record)
        return manifest, self.blobs

    def add_array(self, leaf: Any) -> int:
        if id(leaf) not in self.positions:
            self.positions[id(leaf)] = len(self.leaves)
            self.leaves.append(leaf)
        return self.positions[id(leaf)]

    def add_named(self, leaves: naming.NamedLeaves) -> list[tuple[str, int]]:
        named = [(path, self.add_array(leaf)) for path, leaf in leaves]
        self.require_room(0)
        return named

    def add_arguments(self) -> dict[str, Any]:
        fn, arguments = self.recover().fn, self.recover().arguments
        if arguments is None:
            raise BundleError("the global switch sees only a framework's own arguments")
        tree = trees.Writer(self.add_array, naming.globals_of(fn)).node(arguments)
        leaves = read_refs(naming.argument_leaves(fn, *arguments))
        numbers = [leaf for leaf in leaves if id(leaf[1]) in self.positions]
        return {"tree": tree, "leaves": self.add_named(numbers)}

    def add_stable(self) -> dict[str, Any]:
        assert self.stable is not None
        step, arguments = self.stable()
        tree = trees.Writer(self.add_array, naming.globals_of(self.recover().fn)).node(arguments)
        self.require_room(len(self.blobs.get("step.jaxexport", b"")))
        return {"step": step, "tree": tree}

    def add_jaxpr(self) -> str:
        trace = self.recover().trace()
        text = listing.jaxpr_text(trace.jaxpr, trace.argument_paths)
        self.blobs["jaxpr.txt"] = text.encode()[:_LONGEST_JAXPR]
        return "jaxpr.txt"

    def add_program(self) -> dict[str, Any]:
        trace, selection = self.recover().trace(), self.options.selection
        program = trace.for_replay
        found = boundaries.find(program, self.options.at, trace.input_paths, selection)
        outputs = zip(trace.output_paths, program.outputs, strict=True)
        checked = {i: path for i, (path, x) in enumerate(outputs) if selection.checks(path, x.aval)}

        def step(*inputs: Any) -> tuple[list[Any], Any]:
            if found or trace.jaxpr.effects:
                results, first, _ = probes.run(program, found, inputs, trace.input_paths, selection)
            else:  # exactly the user's program, for a fault that only the compiler makes
                jaxpr, first = trace.pure_jaxpr, probes.NONE_FAILED
                results = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *inputs)
            return [results[i] for i in checked], first != probes.NONE_FAILED

        artifact, devices = exported.serialize(step, self.recover().values)
        self.require_room(len(artifact))
        self.blobs["step.jaxexport"] = artifact
        return {"blob": "step.jaxexport", "devices": devices, "outputs": list(checked.values())}

    def require_room(self, extra: int) -> None:
        size = sum(map(arrays.size_in_bytes, self.leaves)) + extra
        if size > archive.size_limit():
            limit = _settings.BUNDLE_LIMIT_MB
            raise BundleError(f"{size >> 20} MB would pass {limit.name}={limit.read()}")
