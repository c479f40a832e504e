"""Opens a crash bundle, and runs its failing call again."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax

from nanguard._arrays import naming, statistics
from nanguard._arrays.screening import Selection
from nanguard._bundle import archive, arrays, exported, trees
from nanguard._errors import BundleError, Inputs, MissingExtraError, Stable, UsageError, nearest
from nanguard._render import page
from nanguard._trouble import brief
from nanguard._watch import api, one_call
from nanguard._watch.wrapper import Watched, bare
from nanguard.report import ArraySummary, Report


def load_bundle(path: str | os.PathLike[str]) -> "Bundle":
    """Open a crash bundle. Nothing in it is imported, unpickled or run.

    Raises:
        NanguardError: If the file is truncated, foreign, oversized, or from a newer nanguard.
    """
    return Bundle(path)


class Bundle:
    """The evidence of one failure. Get one from `load_bundle`.

    Attributes:
        report: The report that was made when the step failed.
    """

    __module__ = "nanguard"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        self._manifest, self._blobs = archive.read(path)
        with self._reading():
            report = Report.from_dict(self._manifest["report"])
            self.report = dataclasses.replace(report, _exhibits=self._manifest["exhibits"])
            str(self.report)  # these readings refuse fields of the wrong type
            for position, record in enumerate(self._manifest["arrays"]):
                arrays.on_host(record, self._blobs[f"arrays/{position}"])
            with contextlib.suppress(MissingExtraError):
                page.fragment(self.report)

    def __repr__(self) -> str:
        return f"nanguard.load_bundle({self._path!r})"

    @functools.cached_property
    def inputs(self) -> Inputs | None:
        """The failing call's `(args, kwargs)`, or None if they were not saved.

        A container whose class is not loaded comes back as a dict of its fields.
        """
        return self._arguments(None) if "arguments" in self._manifest else None

    @functools.cached_property
    def stable(self) -> Stable | None:
        """The step and the `(args, kwargs)` of a call before the onset, if they were saved."""
        if "stable" not in self._manifest:
            return None
        with self._reading():
            return self._manifest["stable"]["step"], self._arguments(None, "stable")

    @functools.cached_property
    def operands(self) -> list[Any]:
        """The operands of the operation at fault."""
        return [leaf for _, leaf in self._named(self._manifest.get("operands", ()))]

    @property
    def jaxpr(self) -> str | None:
        """The step's jaxpr as text, or None if it could not be traced."""
        with self._reading():
            text = self._blobs.get(self._manifest.get("jaxpr", ""))
        return None if text is None else text.decode(errors="replace")

    def replay(
        self, fn: Callable[..., Any] | None = None, *, like: Callable[[], Any] | None = None
    ) -> Report | None:
        """Run the failing call again. Return its report, or None if it is now finite.

        Args:
            fn: A step to run on the saved inputs, and to diagnose afresh. By default the bundle's
                exported step runs, which needs none of your code.
            like: Needed if the arguments hold objects that a bundle cannot. It returns example
                arguments as a tuple, and their arrays are replaced with the saved ones.
        """
        return self._replay(fn, like)

    def _replay(self, fn: Callable[..., Any] | None, like: Any, **changes: Any) -> Report | None:
        with jax.enable_x64(bool(self._manifest.get("x64"))):
            if fn is None:
                return self._run_exported()
            if like is not None:
                args, kwargs = self._filled(fn, like())
            else:
                self._require("arguments", trees.ASK_FOR_LIKE)
                args, kwargs = self._arguments(naming.globals_of(fn))
            options = api.options_of(fn)
            if not isinstance(fn, Watched):
                saved = {**vars(self._selection()), "at": self._strings("at")}
                options = dataclasses.replace(options, **saved)
            return one_call.report_of(
                bare(fn), dataclasses.replace(options, **changes), (args, kwargs)
            )

    def _run_exported(self) -> Report | None:
        self._require("program", "Give the step with --fn module:function (fn= in Python).")
        self._require("inputs", "")
        with self._reading():
            program, inputs = self._manifest["program"], self._named(self._manifest["inputs"])
            artifact, paths = self._blobs[program["blob"]], list(map(str, program["outputs"]))
        try:
            outputs, boundary_failed = exported.run(artifact, [leaf for _, leaf in inputs])
        except BundleError:
            raise
        except Exception as error:
            raise BundleError(
                f"The step in {self._path} does not run here ({brief(error)}). Give it with --fn."
            ) from error
        if boundary_failed:
            return self.report
        with self._reading():
            bad = self._selection().confirm(zip(paths, outputs, strict=True))
        return dataclasses.replace(self.report, arrays=bad) if bad else None

    def _filled(self, fn: Any, example: Any) -> Inputs:
        if not isinstance(example, tuple):
            raise UsageError(
                f"like must return a tuple of arguments, not {type(example).__name__}."
            )
        self._require("inputs", "")
        with self._reading():
            manifest = self._manifest
            listed = manifest["inputs"] + manifest.get("arguments", {}).get("leaves", [])
        leaves = naming.argument_leaves(fn, example, {})
        saved = {path: x for stored, x in self._named(listed) for path in naming.spellings(stored)}
        for path, leaf in leaves:
            if hasattr(leaf, "shape") and path not in saved:
                raise UsageError(f"The bundle has no {path}. Nearest: {nearest(path, saved)}.")
            if isinstance(leaf, jax.Ref):
                saved[path] = jax.new_ref(saved[path])
        return naming.with_argument_leaves(fn, example, {}, saved)

    def _summaries(self) -> Iterator[ArraySummary]:
        for part in ("inputs", "operands"):
            for path, leaf in self._named(self._manifest.get(part, ())):
                yield statistics.summarize_leaf(path, leaf)

    def _devices_used(self) -> int:
        with self._reading():
            counts = [self._manifest.get("program", {}).get("devices", 1)]
            return max(counts + list(map(arrays.devices_used, self._manifest["arrays"])))

    def _selection(self) -> Selection:
        allowed = self._manifest.get("allow_inf")
        allow_inf = allowed if isinstance(allowed, bool) else self._strings("allow_inf")
        return Selection(self._strings("ignore"), allow_inf)

    def _strings(self, option: Literal["ignore", "allow_inf", "at"]) -> tuple[str, ...]:
        with self._reading():
            return tuple(map(str, self._manifest[option]))  # type: ignore[arg-type]

    def _arguments(self, names: Any, part: Literal["arguments", "stable"] = "arguments") -> Inputs:
        with self._reading():
            args, kwargs = trees.Reader(self._array, names).value(self._manifest[part]["tree"])
            return args, kwargs

    def _named(self, listed: Any) -> naming.NamedLeaves:
        with self._reading():
            return [(str(path), self._array(position)) for path, position in listed]

    def _array(self, position: int) -> Any:
        return arrays.decode(self._manifest["arrays"][position], self._blobs[f"arrays/{position}"])

    def _require(self, part: str, remedy: str) -> None:
        if part not in self._manifest:
            with self._reading():
                reason = self._manifest.get("missing", {}).get(part)
            raise BundleError(f"{self._path} holds no {part} ({reason}). {remedy}".strip())

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except BundleError:
            raise
        except Exception as error:
            raise BundleError(f"{self._path} is damaged ({brief(error)}).") from error
