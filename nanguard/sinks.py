"""Sinks that carry events to dashboards. Give one to `nanguard.add_sink`."""

import collections
import datetime
import functools
import json
import math
import os
import re
import textwrap
import time
import weakref
from collections.abc import Sequence
from typing import Any

from nanguard._errors import UsageError, import_extra
from nanguard._events import delivery, files
from nanguard._events.delivery import Event
from nanguard._events.tensorboard_files import EventFiles
from nanguard._trouble import Contained
from nanguard.report import Report

__all__ = ["JsonLines", "Prometheus", "TensorBoard", "Wandb"]

_COUNTS = {
    "failures": "Steps that gave NaN, Inf or a spike, skipped or not.",
    "skipped": "Steps that were skipped.",
    "rollbacks": "Steps after which an earlier state was handed back.",
    "warnings": "Early warnings: a leaf is growing toward overflow, or a loss is rising.",
}
_LEVELS = {
    "absmax": "The largest magnitude in any checked leaf. Needs history=.",
    "limit_share": "The largest share of its dtype's limit that a leaf uses. Needs history=.",
}
_CAUSES = "Bad steps, by the cause in their report."

_REPORTS = ("nanguard.failure", "nanguard.skipped", "nanguard.rolled_back")
_LEAF_STEP = "nanguard/leaf_step"
_MOST_WAITING, _MOST_SIZES = 10_000, 1000

_metrics_by_registry: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


class JsonLines:
    """Appends each event to a file as one line, whole even if several processes share the file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = files.local_path(path)

    def __call__(self, event: Event) -> None:
        files.append_line(self._path, json.dumps(event))


class TensorBoard:
    """Writes running counts as scalars, and reports as text, under `nanguard/<function>/`."""

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self._summary = import_extra("tensorboardX.summary", "tensorboard")
        self._files = EventFiles(os.fspath(logdir))
        self._totals = _Totals()
        self._last_steps: dict[str, int] = {}  # by tag

    def __call__(self, event: Event) -> None:
        prefix, totals = _prefix(event["function"]), self._totals.after(event)
        step, wall_time = event["step"], _timestamp(event)
        # TensorBoard drops a tag's points from a step on when that step comes again. So no step
        # may go back, not even after a rollback, and each text needs one of its own.
        for name in totals if step is not None or any(_counts(event).values()) else ():
            tag = f"{prefix}/{name}"
            self._files.write(
                self._summary.scalar(tag, totals[name]), self._at(tag, step, 0), wall_time
            )
        for tag, value in _activations(event).items():
            self._files.write(self._summary.scalar(tag, value), self._at(tag, step, 0), wall_time)
        if text := _text(event):
            tag = f"{prefix}/{'report' if event['event'] in _REPORTS else 'warning'}"
            code_block = textwrap.indent(text, "    ")  # or it would be read as Markdown
            self._files.write(
                self._summary.text(tag, code_block), self._at(tag, step, 1), wall_time
            )
        self._files.flush(is_urgent=event["event"] == "nanguard.failure")

    def flush(self) -> None:
        self._files.flush(is_urgent=True)

    def _at(self, tag: str, step: int | None, gap: int) -> int:
        self._last_steps[tag] = max(step or 0, self._last_steps.get(tag, -gap) + gap)
        return self._last_steps[tag]

    def _chart(self, function: str, step: int, paths: Sequence[str], sizes: Any) -> None:
        for point in _points(function, paths, sizes).items():
            self._files.write(self._summary.scalar(*point), step, time.time())
        self._files.flush(is_urgent=False)


class Wandb:
    """Logs running counts to a W&B run, and the latest report to its summary.

    Its charts have `nanguard/step` as their x-axis. A W&B step has room for one point, and to
    advance it would cost you your next `log`. So each failure waits for a step of yours that holds
    none yet, and those that are left are written when the run finishes.
    """

    def __init__(self, run: Any) -> None:
        if not hasattr(run, "define_metric"):
            raise UsageError(f"Wandb needs the result of wandb.init(), not {type(run).__name__}.")
        self._run = run
        self._totals = _Totals()
        self._waiting: collections.deque[dict[str, float]] = collections.deque(maxlen=_MOST_WAITING)
        self._sizes: collections.deque[dict[str, float]] = collections.deque(maxlen=_MOST_SIZES)
        self._taken_step: int | None = None  # the W&B step that holds the latest failure
        self._charted_step: int | None = None  # and the one that holds the latest sizes
        self._charted: set[str] = set()
        run.define_metric("nanguard/*", step_metric="nanguard/step")
        with Contained("cannot give each failure its own point in W&B"):
            sdk = import_extra("wandb.sdk.wandb_run", "wandb")
            run._teardown_hooks.append(sdk.TeardownHook(self._finish, sdk.TeardownStage.EARLY))

    def __call__(self, event: Event) -> None:
        prefix = _prefix(event["function"])
        for one in _one_for_each_step(event):
            row = {f"{prefix}/{name}": value for name, value in self._totals.after(one).items()}
            row |= (activations := _activations(one)) | {"nanguard/step": one["step"] or 0}
            if _counts(one)["failures"] or _counts(one)["warnings"] or activations:
                self._waiting.append(row)
        # In W&B's shared mode a run has no step to protect.
        step = None if self._run.settings.mode == "shared" else self._run.step
        if step is None or step != self._taken_step:
            self._taken_step = step if self._waiting else None
            self._run.log(self._waiting.popleft() if self._waiting else row, commit=step is None)
        if text := _text(event):
            self._run.summary[f"{prefix}/report"] = text

    def _chart(self, function: str, step: int, paths: Sequence[str], sizes: Any) -> None:
        """Against an axis of their own, so that they can share a W&B step with a failure."""
        self._sizes.append(row := _points(function, paths, sizes) | {_LEAF_STEP: step})
        for name in row.keys() - self._charted:  # by name, which outranks the glob for the counts
            self._run.define_metric(name, None if name == _LEAF_STEP else _LEAF_STEP)
        self._charted.update(row)
        is_shared = self._run.settings.mode == "shared"
        if (own := 0 if is_shared else self._run.step) != self._charted_step or is_shared:
            self._charted_step = own
            self._run.log(self._sizes.pop(), commit=is_shared)
            self._sizes.clear()  # the chart keeps up with the run, at the user's own pace

    def _finish(self) -> None:
        delivery.flush()
        with Contained("could not write its last points to W&B"):
            while queues := [queue for queue in (self._waiting, self._sizes) if queue]:
                self._run.log({}, commit=True)
                for queue in queues:
                    self._run.log(queue.popleft(), commit=False)


class Prometheus:
    """Keeps `nanguard_*` metrics, labelled by function, in a `prometheus_client` registry."""

    def __init__(self, registry: Any = None) -> None:
        client = import_extra("prometheus_client", "prometheus")
        registry = client.REGISTRY if registry is None else registry
        gauges = {
            **_LEVELS,
            "step": "The step of the latest event.",
            "last_event_timestamp_seconds": "When the latest event was emitted.",
        }
        if registry not in _metrics_by_registry:  # a registry refuses the same name twice
            _metrics_by_registry[registry] = {
                name: kind(f"nanguard_{name}", meaning, ["function"], registry=registry)
                for kind, metrics in ((client.Counter, _COUNTS), (client.Gauge, gauges))
                for name, meaning in metrics.items()
            } | {
                "causes": client.Counter(
                    "nanguard_causes", _CAUSES, ["function", "cause"], registry=registry
                )
            }
        self._metrics = _metrics_by_registry[registry]

    def __call__(self, event: Event) -> None:
        function = event["function"]
        for name, count in _counts(event).items():  # adding 0 makes the series, for `increase()`
            self._metrics[name].labels(function).inc(count)
        if failures := _counts(event)["failures"]:
            self._metrics["causes"].labels(function, event.get("cause", "unknown")).inc(failures)
        emitted = _timestamp(event)
        gauges = {**_levels(event), "step": event["step"], "last_event_timestamp_seconds": emitted}
        for name, value in gauges.items():
            if value is not None:
                self._metrics[name].labels(function).set(value)


class _Totals:
    """Running counts, by function."""

    def __init__(self) -> None:
        self._counts: dict[str, collections.Counter[str]] = {}

    def after(self, event: Event) -> dict[str, float]:
        totals = self._counts.setdefault(event["function"], collections.Counter())
        totals.update(_counts(event))
        return {**totals, **_levels(event)}


def _one_for_each_step(event: Event) -> list[Event]:
    """A `nanguard.repeated` event as one for each step that it lists, and one for any others."""
    *listed, _ = event["steps"] if event["event"] == "nanguard.repeated" else [None]
    rest = event | {"count": event["count"] - len(listed)} if listed else event
    return [*(event | {"step": step, "count": 1} for step in listed), rest]


def _counts(event: Event) -> dict[str, int]:
    kind = event["event"].removeprefix("nanguard.")
    failures = event["count"] if kind == "repeated" else int(event["event"] in _REPORTS)
    return {
        "failures": failures,
        "skipped": failures if kind == "skipped" or event.get("skipped") is True else 0,
        "rollbacks": int(kind == "rolled_back"),
        "warnings": int(kind == "warning" and event.get("kind") in ("growth", "rising")),
    }


def _levels(event: Event) -> dict[str, float]:
    """Only finite numbers: one NaN would poison every aggregate."""
    is_health = event["event"] == "nanguard.health"
    return {name: event[name] for name in _LEVELS if is_health and type(event.get(name)) is float}


def _activations(event: Event) -> dict[str, float]:
    """Each layer's largest, by the name of its chart."""
    layers = event["layers"] if event["event"] == "nanguard.audit" else {}
    names = _chart_names(tuple(sorted(layers)))
    prefix = f"{_prefix(event['function'])}/layer_absmax"
    return {f"{prefix}/{name}": layers[x] for name, x in zip(names, sorted(layers), strict=True)}


def _text(event: Event) -> str | None:
    if event["event"] in _REPORTS:
        return str(Report.from_dict(event))
    return event["message"] if event["event"] == "nanguard.warning" else None


def _timestamp(event: Event) -> float:
    return datetime.datetime.fromisoformat(event["time"]).timestamp()


def _prefix(function: str) -> str:
    return f"nanguard/{files.safe_name(function)}"


def _points(function: str, paths: Sequence[str], sizes: Any) -> dict[str, float]:
    """Each leaf's finite sizes, by the name of their chart."""
    return {
        f"{_prefix(function)}/{measure}/{name}": float(size)
        for name, row in zip(_chart_names(tuple(paths)), sizes, strict=True)
        for measure, size in zip(("leaf_absmax", "leaf_rms"), row, strict=True)
        if math.isfinite(size)
    }


@functools.lru_cache(maxsize=16)
def _chart_names(paths: tuple[str, ...]) -> list[str]:
    """`return[0]['w']` as `return.0.w`. A number tells apart those that would be alike."""
    names = [".".join(re.findall(r"[\w-]+", path)) for path in paths]
    counts = collections.Counter(names)
    return [f"{name}-{i}" if counts[name] > 1 else name for i, name in enumerate(names)]
