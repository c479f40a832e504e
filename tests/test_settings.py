import re

import jax
import jax.numpy as jnp
import pytest

import nanguard
from nanguard import _cli, _settings
from tests.helpers import BAD, GOOD, ROOT, failure, logarithm, named


@pytest.mark.parametrize("text", ["1", "true", " ON ", "Yes\r", '"1"', "TRUE\t", "1  # for now"])
def test_ways_to_say_yes(text, monkeypatch):
    monkeypatch.setenv("NANGUARD", text)
    assert _settings.SWITCH.read() is True


@pytest.mark.parametrize("text", ["0", "False", " off", "NO ", "'no'"])
def test_ways_to_say_no(text, monkeypatch):
    monkeypatch.setenv("NANGUARD", text)
    assert _settings.SWITCH.read() is False


@pytest.mark.parametrize(
    ("text", "globs"),
    [
        ("a, b ,", ("a", "b")),
        ("return['x,y'],state.*", ("return['x,y']", "state.*")),
        ('"return[0]"', ("return[0]",)),
        *((text, ("a", "b*")) for text in ('"a","b*"', "'a', 'b*'", '"a,b*"', "a;b*", "a b*")),
        *(
            (text, ("a", "b*"))
            for text in ("a\r\nb*", '["a", "b*"]', "\u201ca\u201d;\u201cb*\u201d")
        ),
        ("""'["return['a; b']", "x[0]"]'""", ("return['a; b']", "x[0]")),
        ("a, b*  # not return*", ("a", "b*")),
        ('"a"  # one\r\nb#2', ("a", "b#2")),
        ("return['run #2']", ("return['run #2']",)),
        ("# none yet", ()),
        ("<captured Ref>[0];f.<locals>.g", ("<captured Ref>[0]", "f.<locals>.g")),
    ],
)
def test_lists_of_globs(text, globs, monkeypatch):
    monkeypatch.setenv("NANGUARD_IGNORE", text)
    assert _settings.IGNORE.read() == globs


@pytest.mark.parametrize(
    ("name", "text", "choices"),
    [
        ("NANGUARD", "maybe", "1/true/on/yes"),
        ("NANGUARD_ON_ERROR", "skpi", "raise, warn, skip, debug"),
        ("NANGUARD_BUNDLE_LIMIT_MB", "2 GB", "whole number"),
        ("NANGUARD_DIAGNOSE_TIMEOUT", "5m", "number of seconds"),
    ],
)
def test_a_bad_value_lists_the_choices(name, text, choices, monkeypatch):
    monkeypatch.setenv(name, text)
    with pytest.raises(nanguard.NanguardError, match=f"{name}=.*{choices}"):
        nanguard.watch(logarithm)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("600", 600), ("'0.5'", 0.5), ("30 s  # was 10", 30), ("1e3", 1000), ("None", float("inf"))],
)
def test_ways_to_give_seconds(text, seconds, monkeypatch):
    monkeypatch.setenv("NANGUARD_DIAGNOSE_TIMEOUT", text)
    assert _settings.DIAGNOSE_TIMEOUT.read() == seconds


def test_a_path_may_hold_what_looks_like_a_comment(monkeypatch):
    monkeypatch.setenv("NANGUARD_BUNDLE_DIR", "run #2")
    assert _settings.BUNDLE_DIR.read() == "run #2"


def test_a_misspelt_name_gets_the_nearest(monkeypatch):
    monkeypatch.setenv("NANGUARD_ONERROR", "warn")
    with pytest.warns(UserWarning, match="Valid names: NANGUARD_ON_ERROR"):
        nanguard.watch(logarithm)


def test_an_argument_beats_the_environment(monkeypatch):
    monkeypatch.setenv("NANGUARD_ON_ERROR", "Warn")
    monkeypatch.setenv("NANGUARD_IGNORE", "matches_nothing_here")
    assert jnp.isnan(nanguard.watch(jax.jit(logarithm))(BAD)).any()
    failure(nanguard.watch(jax.jit(logarithm), on_error="raise"), BAD)


def test_knobs_prints_current_values(monkeypatch, capsys):
    monkeypatch.setenv("NANGUARD_ON_ERROR", "warn")
    assert _cli.main(["knobs"]) == 0
    out = capsys.readouterr().out
    assert "NANGUARD_ON_ERROR=warn\n" in out
    assert all(f"{setting.name}=" in out for setting in _settings.ALL)


def test_the_docs_table_is_the_declared_one():
    rows = re.findall(r"^\| `NANGUARD.*", (ROOT / "docs" / "reference.md").read_text(), re.M)
    assert rows == [
        f"| `{s.name}` | {s.kind} | {s.default_text} | {s.help} |" for s in _settings.ALL
    ]


def swallows(x):
    return jax.numpy.argmax(jax.numpy.log(x))


@pytest.mark.parametrize("text", ["ops", " OPS ", "'op:log'", "inputs; Op: log", '["op:lo*"]'])
def test_boundaries_from_the_environment(monkeypatch, text):
    monkeypatch.setenv("NANGUARD_AT", text)
    assert failure(nanguard.watch(jax.jit(swallows)), BAD).report.origin.primitive == "log"


def test_a_boundary_from_the_environment_that_cannot_apply_is_told_and_stops_nothing(
    monkeypatch, events
):
    monkeypatch.setenv("NANGUARD_AT", "op:lgo")
    assert nanguard.watch(jax.jit(swallows))(GOOD) == nanguard.watch(lambda x: int(swallows(x)))(
        GOOD
    )
    assert [event["kind"] for event in named(events, "warning")] == ["unchecked"] * 2
    monkeypatch.setenv("NANGUARD_AT", "everywhere")
    with pytest.raises(nanguard.NanguardError, match="NANGUARD_AT='everywhere' is not valid"):
        nanguard.watch(swallows)


def test_history_from_the_environment(monkeypatch):
    monkeypatch.setenv("NANGUARD_HISTORY", "4")
    step = nanguard.watch(jax.jit(jax.numpy.log))
    step(GOOD)
    assert failure(step, BAD).report.history["return"]["steps"] == [0, 1]
