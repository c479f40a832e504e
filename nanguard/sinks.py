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
from nanguard._events import files
from nanguard._events.delivery import Event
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

    It never advances the run's step. Its charts have `nanguard/step` as their x-axis.
    """

    def __init__(self, run: Any) -> None:
        if not hasattr(run, "define_metric"):
            raise UsageError(f"Wandb needs the result of wandb.init(), not {type(run).__name__}.")
        self._run = run
        self._totals = _Totals()
        run.define_metric("nanguard/*", step_metric="nanguard/step")

    def __call__(self, event: Event) -> None:
        prefix = _prefix(event)
        row = {f"{prefix}/{name}": value for name, value in self._totals.after(event).items()}
        # With a step W&B would drop a late row; a commit would cost the user their next one.
        self._run.log({**row, "nanguard/step": event["step"] or 0}, commit=False)
        if text := _text(event):
            self._run.summary[f"{prefix}/report"] = text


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
            }
        self._metrics = _metrics_by_registry[registry]

    def __call__(self, event: Event) -> None:
        function = event["function"]
        for name, count in _counts(event).items():  # adding 0 makes the series, for `increase()`
            self._metrics[name].labels(function).inc(count)
        emitted = _timestamp(event)
        gauges = {**_levels(event), "step": event["step"], "last_event_timestamp_seconds": emitted}
        for name, value in gauges.items():
            if value is not None:
                self._metrics[name].labels(function).set(value)


class _Totals:
    def __init__(self) -> None:
        self._counts: dict[str, collections.Counter[str]] = {}

    def after(self, event: Event) -> dict[str, float]:
        totals = self._counts.setdefault(event["function"], collections.Counter())
        totals.update(_counts(event))
        return {**totals, **_levels(event)}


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
