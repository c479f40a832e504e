import json
import logging
import resource
import threading
import time

import jax
import pytest
import structlog

import nanguard
from tests.helpers import BAD, GOOD, failure, logarithm, named, run, script

STEP = jax.jit(logarithm)


@pytest.fixture
def add_sink():
    added = []
    yield lambda sink: (nanguard.add_sink(sink), added.append(sink))
    for sink in added:
        nanguard.remove_sink(sink)


def test_a_failure_is_one_strict_json_event_with_the_callers_context(events):
    step = nanguard.watch(STEP)
    with structlog.contextvars.bound_contextvars(run="r7", loss=float("nan"), step="theirs"):
        step(GOOD)
        report = failure(step, BAD).report
    assert [event["event"] for event in events] == [
        "nanguard.started",
        "nanguard.health",
        "nanguard.failure",
    ]
    for event in json.loads(json.dumps(events, allow_nan=False)):
        assert {"function", "step", "process_index", "time", "schema"} <= event.keys()
        assert (event["run"], event["loss"]) == ("r7", "nan")
    assert nanguard.Report.from_dict(events[-1]) == report


def test_configured_structlog_receives_the_fields():
    with structlog.testing.capture_logs() as logs:
        failure(nanguard.watch(STEP), BAD)
    structlog.reset_defaults()
    (entry,) = named(logs, "failure")
    assert (entry["log_level"], entry["origin"]["primitive"]) == ("error", "log")


def test_a_stdlib_logger_receives_json(caplog):
    failure(nanguard.watch(STEP, logger=logging.getLogger("mine")), BAD)
    (record,) = [record for record in caplog.records if record.name == "mine"]
    assert json.loads(record.getMessage())["origin"]["primitive"] == "log"


def test_a_broken_logger_does_not_hide_the_failure(as_released):
    class Broken:
        def error(self, *args, **kwargs):
            raise OSError("disk full")

    assert failure(nanguard.watch(STEP, logger=Broken()), BAD).report.origin.primitive == "log"


def test_the_failure_is_flushed_before_the_exception_leaves(add_sink):
    class Buffered(list):
        flushed = ()

        def __call__(self, event):
            time.sleep(0.05)
            self.append(event)

        def flush(self):
            self.flushed = list(self)

    add_sink(sink := Buffered())
    failure(nanguard.watch(STEP), BAD)
    assert len(named(sink.flushed, "failure")) == 1


def test_stuck_and_broken_sinks_stop_neither_training_nor_other_sinks(
    add_sink, tmp_path, as_released
):
    release = threading.Event()
    add_sink(lambda event: release.wait())
    add_sink(lambda event: 1 / 0)
    add_sink(nanguard.sinks.JsonLines(tmp_path / "events.jsonl"))
    step = nanguard.watch(STEP)
    step(GOOD)
    failure(step, BAD)
    release.set()
    lines = (tmp_path / "events.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["event"] == "nanguard.failure"


@pytest.mark.slow
def test_the_log_file_stays_whole_with_several_processes_that_crash(tmp_path):
    program = script(
        tmp_path,
        """
        import os, numpy, nanguard
        os.fork(), os.fork()
        for _ in range(25):
            try:
                nanguard.check_finite(numpy.float32("nan"), "x" * 20_000)
            except FloatingPointError:
                pass
        os._exit(1)
        """,
    )
    run(program, NANGUARD_LOG=tmp_path / "log" / "events.jsonl")
    lines = (tmp_path / "log" / "events.jsonl").read_text().splitlines()
    assert [len(json.loads(line)["context"]) for line in lines] == [20_000] * 100


@pytest.mark.slow
def test_importing_starts_no_backend_and_changes_no_setting():
    result = run(
        "-c",
        "import logging, jax, structlog\n"
        "before = dict(jax.config.values), jax.jit\n"
        "import nanguard\n"
        "assert not jax._src.xla_bridge.backends_are_initialized()\n"
        "assert before == (dict(jax.config.values), jax.jit)\n"
        "assert not (structlog.is_configured() or logging.getLogger('nanguard').hasHandlers())\n"
        "nanguard.check_finite(float('nan'))",
    )
    assert "nanguard.failure: NaN in" in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize("route", ["the variable", "a sink"])
def test_a_short_write_spoils_one_line_only(route, tmp_path, monkeypatch, caplog):
    (log := tmp_path / "events.jsonl").write_text(padding := json.dumps("x" * 2**23) + "\n")
    if route == "a sink":
        nanguard.add_sink(sink := nanguard.sinks.JsonLines(log))
    else:
        monkeypatch.setenv("NANGUARD_LOG", str(log))
    step, limits = (
        nanguard.watch(logarithm, diagnose_timeout=0),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (len(padding) + 40, limits[1])
    )  # Python ignores its signal
    try:
        failure(step, BAD)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    failure(step, BAD)
    if route == "a sink":
        nanguard.remove_sink(sink)
    _, spoilt, *whole = log.read_text().splitlines()
    assert (len(spoilt), json.loads(whole[-1])["step"]) == (40, 1)
    assert "only part of a line" in caplog.text
