"""A failure that `lag` has left unread is raised before it can do harm."""

import signal

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from flax.training import checkpoints

import nanguard
from nanguard._diagnosis.origin import search
from tests.helpers import BAD, GOOD, failure, logarithm, run, script
from tests.watch.test_signals import handling, signal_next


def update(state, x):
    return {"w": state["w"] + 1 + 0 * logarithm(x).sum()}


@pytest.mark.parametrize("is_async", [True, False])
def test_a_manager_keeps_its_last_good_checkpoint_and_can_go_on(is_async, tmp_path):
    options = ocp.CheckpointManagerOptions(2, max_to_keep=1, enable_async_checkpointing=is_async)
    with ocp.CheckpointManager(tmp_path, options=options) as manager, nanguard.enable(lag=1):
        step, state = jax.jit(update), {"w": jnp.zeros(2)}
        for number, x in enumerate([GOOD, GOOD, GOOD]):
            manager.save(number, args=ocp.args.StandardSave(state := step(state, x)))
        state = step(state, BAD)
        assert not manager.save(3, args=ocp.args.StandardSave(state))
        error = failure(manager.save, 4, args=ocp.args.StandardSave(state))
        assert manager.restore(manager.latest_step())["w"].tolist() == [3, 3]
        assert manager.save(4, args=ocp.args.StandardSave(error.inputs[0][0]))


SAVERS = {
    "a checkpointer": lambda path, state: ocp.PyTreeCheckpointer().save(path, state, force=True),
    "flax": lambda path, state: checkpoints.save_checkpoint(path, state, 0, overwrite=True),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_a_checkpoint_is_not_overwritten(save, tmp_path):
    step, path = nanguard.watch(jax.jit(update), lag=3), tmp_path / "last"
    save(path, state := step({"w": jnp.zeros(2)}, GOOD))
    before = {file: file.stat().st_mtime_ns for file in path.rglob("*")}
    failure(save, path, step(state, BAD))
    assert before == {file: file.stat().st_mtime_ns for file in path.rglob("*")} != {}


def test_a_handler_can_save_in_the_middle_of_a_late_diagnosis(tmp_path, monkeypatch):
    step, state = nanguard.watch(jax.jit(update, donate_argnums=0), lag=2), {"w": jnp.zeros(2)}
    signal_next(monkeypatch, search.Search, "run", signal.SIGTERM)
    with (
        handling(signal.SIGTERM, lambda *_: SAVERS["a checkpointer"](tmp_path, state)),
        pytest.raises(nanguard.NumericalInstabilityException),
    ):
        for x in (GOOD, BAD, GOOD, GOOD):
            state = step(state, x)
    assert ocp.PyTreeCheckpointer().restore(tmp_path)["w"].tolist() == [1, 1]


def test_a_late_failure_fails_its_own_cell(tmp_path):
    program = script(
        tmp_path,
        """
        from IPython.core.interactiveshell import InteractiveShell

        cells = [
            "import jax, nanguard; step = nanguard.watch(jax.jit(jax.numpy.log), lag=1)",
            "w = step(step(0.5))",
            "w = step(2.0)",
        ]
        for cell in cells:
            print("succeeded:", InteractiveShell.instance().run_cell(cell).success)
        """,
    )
    done = run(program, IPYTHONDIR=tmp_path)
    outputs = done.stdout.split("succeeded: ")
    assert [text.split()[0] for text in outputs[1:]] == ["True", "False", "True"]
    assert ("NaN in log at step 1" in outputs[1], done.returncode) == (True, 0)


def test_a_report_names_the_cell(tmp_path):
    program = script(
        tmp_path,
        """
        from IPython.core.interactiveshell import InteractiveShell

        cells = [
            "import jax, nanguard",
            "def step(x):\\n    return jax.numpy.log(x - 2)",
            "print(nanguard.diagnose(jax.jit(step), 1.0))",
        ]
        for cell in cells:
            InteractiveShell.instance().run_cell(cell, store_history=True)
        """,
    )
    assert "log, at cell In[2]:2" in run(program, IPYTHONDIR=tmp_path).stdout
