import dataclasses
import json
import pickle

import jax
import jax.numpy as jnp
import pytest

import nanguard
from tests import training
from tests.helpers import failure


@pytest.fixture(scope="module")
def error():
    step = nanguard.watch(jax.jit(training.step))
    return failure(step, training.new_state(), training.batch(0, poisoned=True))


def test_the_dict_is_strict_json_with_the_documented_fields(error):
    data = json.loads(json.dumps(error.report.to_dict(), allow_nan=False))
    assert " ".join(data) == (
        "schema function step context arrays origin trail verdict reason cause onset rate growth "
        "hint what_ifs fixes fix_status history environment"
    )
    assert " ".join(data["origin"]) == (
        "kind input primitive phase file line source stack scope iterations index grid_index "
        "operands result values value inside layer"
    )
    assert " ".join(data["arrays"][0]) == (
        "path shape rank dtype residency nan posinf neginf finite min max mean std first_bad "
        "bad_shards"
    )
    assert nanguard.Report.from_dict(data) == error.report


def test_keys_and_values_from_a_later_release_are_accepted(error):
    data = error.report.to_dict() | {"novel": 1, "verdict": "cosmic_ray"}
    data["origin"]["novel"] = [1]
    report = nanguard.Report.from_dict(data)
    assert report == dataclasses.replace(error.report, verdict="cosmic_ray")


def test_the_exception_survives_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, FloatingPointError)
    assert isinstance(copy, nanguard.NanguardError)
    assert (copy.report, str(copy)) == (error.report, str(error))


def test_the_text_fits_one_screen_with_the_cause_first(error):
    lines = str(error).splitlines()
    assert len(lines) <= 24
    assert lines[0] == "NaN in step at step 0"
    assert lines[2].startswith("  Origin   log, at training.py:")
    assert "log(0) = -inf at [3]" in lines[4]


@pytest.mark.parametrize(
    ("fn", "text", "without_value"),
    [
        (lambda x: -1 / (x * x), "-1 / 0 = -inf at [0]", "= -inf at"),
        (lambda x: (1 / x)[1:], "1 / -0 = -inf at [1]", "= +/-inf at"),
        (lambda x: (1 / x)[:1], "1 / 0 = inf at [0]", "= +/-inf at"),
    ],
)
def test_an_inf_is_printed_with_its_sign(fn, text, without_value):
    report = nanguard.diagnose(jax.jit(fn), jnp.float32([0.0, -0.0]))
    assert text in str(report)
    stored = report.to_dict()
    del stored["origin"]["value"]
    assert without_value in str(nanguard.Report.from_dict(stored))
