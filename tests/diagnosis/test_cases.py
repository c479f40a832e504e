import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import nanguard
from nanguard._diagnosis import investigate
from tests.cases import score
from tests.diagnosis import oracle
from tests.helpers import marked_by_imports, run

pytestmark = pytest.mark.slow

CASES = sorted(
    x for x in Path(score.__file__).parent.glob("*.py") if not x.stem.startswith("score")
)


@pytest.mark.parametrize("path", [*map(marked_by_imports, CASES)], ids=lambda path: path.stem)
def test_quiet_when_healthy_and_right_and_true_when_not(path, monkeypatch):
    def diagnose(*args):
        reports.append((found := real(*args)).report)
        return found

    case, reports, real = score.load(path), [], investigate.diagnose
    monkeypatch.setattr(investigate, "diagnose", diagnose)
    assert score.judge(case, score.run_nanguard) == (None, None, None)
    # In a chaotic rollout, two evaluations that round differently share no numbers.
    if case.EXPECT is not None and path.stem != "long_rollout_gradient_explodes":
        (report,) = reports
        oracle.check(report, case.step, *case.bad())


@pytest.mark.parametrize(
    "lie",
    [
        {"values": (1.0,)},
        {"index": (0,)},
        {"kind": "nan"},
        {"value": "inf"},
        {"line": 1},
        {"iterations": (1,)},
        {"cause": "overflow"},
        {"cause": "outside_domain"},
        {"trail": (nanguard.report.TrailStep(primitive="log", kind="nan", file=__file__, line=1),)},
    ],
    ids=str,
)
def test_the_oracle_catches_a_false_claim(lie):
    def step(x):
        return jnp.log(x) * x

    x = jnp.array([1.0, 0.0])
    report = nanguard.diagnose(jax.jit(step), x)
    oracle.check(report, step, x)
    if not hasattr(report, next(iter(lie))):
        lie = {"origin": dataclasses.replace(report.origin, **lie)}
    with pytest.raises(AssertionError):
        oracle.check(dataclasses.replace(report, **lie), step, x)


@pytest.mark.parametrize(
    ("scorer", "words"),
    [("score_fixes", "works 1/1, wrong fixes 0"), ("score_search", "found 1/1")],
)
def test_a_case_gets_its_fix_and_its_failure_is_found(scorer, words):
    result = run(f"tests/cases/{scorer}.py", "--only", "log_of_softmax")
    assert (result.returncode, words in result.stdout) == (0, True), result.stdout + result.stderr
