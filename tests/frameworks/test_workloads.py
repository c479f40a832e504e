"""On real tasks, a NaN batch costs one step, and a burst of the learning rate is rolled back."""

import pytest

from benchmarks import rollback
from tests.helpers import named


@pytest.mark.parametrize("task", rollback.TASKS.values(), ids=rollback.TASKS)
def test_a_nan_batch_costs_one_step_and_a_burst_is_undone(task, monkeypatch):
    monkeypatch.setattr(rollback, "STEPS", 1000)
    bad, burst = (200, 903), range(600, 608)
    events, _ = rollback.train(task, 7, bad, burst, on_error="rollback", spikes="loss")
    went = {event["step"]: event["to_step"] for event in named(events, "rolled_back")}
    assert [went[step] for step in bad] == list(bad)
    assert 600 - 64 <= min(went[step] for step in went if 600 < step < 610) <= 600
