"""Sinks that carry events to dashboards. Give one to `nanguard.add_sink`."""

import collections
import datetime
import json
import os
import secrets
import textwrap
import weakref
from typing import Any

from nanguard._errors import UsageError, import_extra
from nanguard._events import delivery, files
from nanguard._events.delivery import Event
from nanguard._trouble import Contained
from nanguard.report import Report

__all__ = ["JsonLines", "Prometheus", "TensorBoard", "Wandb"]

_COUNTS = {
    "failures": "Steps that gave NaN or Inf, skipped or not.",
    "skipped": "Steps that were skipped.",
    "warnings": "Early warnings of a leaf that is growing toward overflow.",
}
_LEVELS = {
    "absmax": "The largest magnitude in any checked leaf. Needs history=.",
    "limit_share": "The largest share of its dtype's limit that a leaf uses. Needs history=.",
}
_CAUSES = "Steps that gave NaN or Inf, by the cause in their report."

_MOST_WAITING = 10_000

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
        # Not `SummaryWriter`, whose `flush` does not wait for its queue.
        self._files = import_extra("tensorboardX.event_file_writer", "tensorboard")
        self._files.directory_check(os.fspath(logdir))
        suffix = f".nanguard.{secrets.token_hex(4)}"  # or a file from the same second is replaced
        self._writer = self._files.EventsWriter(os.path.join(logdir, "events"), suffix)
        self._totals = _Totals()

    def __call__(self, event: Event) -> None:
        prefix, totals = _prefix(event), self._totals.after(event)
        summaries = [self._summary.scalar(f"{prefix}/{name}", totals[name]) for name in totals]
        if text := _text(event):
            code_block = textwrap.indent(text, "    ")  # or it would be read as Markdown
            summaries.append(self._summary.text(f"{prefix}/report", code_block))
        when = {"step": event["step"] or 0, "wall_time": _timestamp(event)}
        for summary in summaries:
            self._writer.write_event(self._files.event_pb2.Event(summary=summary, **when))
        self._writer.flush()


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
        self._taken_step: int | None = None  # the W&B step that holds the latest failure
        run.define_metric("nanguard/*", step_metric="nanguard/step")
        with Contained("cannot give each failure its own point in W&B"):
            sdk = import_extra("wandb.sdk.wandb_run", "wandb")
            run._teardown_hooks.append(sdk.TeardownHook(self._finish, sdk.TeardownStage.EARLY))

    def __call__(self, event: Event) -> None:
        prefix = _prefix(event)
        for one in _one_for_each_step(event):
            row = {f"{prefix}/{name}": value for name, value in self._totals.after(one).items()}
            row["nanguard/step"] = one["step"] or 0
            if _counts(one)["failures"] or _counts(one)["warnings"]:
                self._waiting.append(row)
        # In W&B's shared mode a run has no step to protect.
        step = None if self._run.settings.mode == "shared" else self._run.step
        if step is None or step != self._taken_step:
            self._taken_step = step if self._waiting else None
            self._run.log(self._waiting.popleft() if self._waiting else row, commit=step is None)
        if text := _text(event):
            self._run.summary[f"{prefix}/report"] = text

    def _finish(self) -> None:
        delivery.flush()
        with Contained("could not write its last points to W&B"):
            while self._waiting:
                self._run.log({}, commit=True)
                self._run.log(self._waiting.popleft(), commit=False)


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
    failures = event["count"] if kind == "repeated" else int(kind in ("failure", "skipped"))
    return {
        "failures": failures,
        "skipped": failures if kind == "skipped" or event.get("skipped") is True else 0,
        "warnings": int(kind == "warning" and event.get("kind") == "growth"),
    }


def _levels(event: Event) -> dict[str, float]:
    """Only finite numbers: one NaN would poison every aggregate."""
    is_health = event["event"] == "nanguard.health"
    return {name: event[name] for name in _LEVELS if is_health and type(event.get(name)) is float}


def _text(event: Event) -> str | None:
    if event["event"] in ("nanguard.failure", "nanguard.skipped"):
        return str(Report.from_dict(event))
    return event["message"] if event["event"] == "nanguard.warning" else None


def _timestamp(event: Event) -> float:
    return datetime.datetime.fromisoformat(event["time"]).timestamp()


def _prefix(event: Event) -> str:
    return f"nanguard/{files.safe_name(event['function'])}"
