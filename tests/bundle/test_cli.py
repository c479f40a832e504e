import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nanguard import _cli
from tests.bundle.test_bundles import FORMAT_1, crash
from tests.helpers import BAD, GOOD, logarithm, mesh, run, sharded


@pytest.mark.slow
def test_replay_needs_none_of_the_users_code(tmp_path):
    result = run("-m", "nanguard", "replay", FORMAT_1, cwd=tmp_path)
    assert result.returncode == 1
    assert "Origin   log" in result.stdout


@pytest.mark.slow
def test_a_sharded_step_replays_in_a_process_with_default_devices(tmp_path):
    step = jax.shard_map(logarithm, mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P("data"))
    result = run("-m", "nanguard", "replay", crash(tmp_path, jax.jit(step), sharded(BAD)))
    assert result.returncode == 1, result.stderr
    assert "bad shards: cpu:2" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replay", "absent.nanguard"], "No such file"),
        (["replay", FORMAT_1, "--fn", "step"], "module:function"),
        (["replay", FORMAT_1, "--fn", "absent:step"], "Cannot import absent"),
        (["replay", FORMAT_1, "--fn", "tests.training:stp"], "Nearest: step"),
        (["replay", FORMAT_1, "--fn", "tests.helpers:logarithm"], "failed on the saved inputs"),
        (["report", FORMAT_1, "-o", FORMAT_1], "the bundle itself"),
        (["inspect", __file__], "not a nanguard bundle"),
        (["run", "absent.py"], "no script"),
    ],
)
def test_bad_input_exits_with_2(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    assert _cli.main(list(map(str, arguments))) == 2
    assert message in capsys.readouterr().err


def test_inspect(tmp_path, capsys):
    np.save(tmp_path / "clean.npy", GOOD)
    np.savez(tmp_path / "both.npz", good=GOOD, bad=GOOD * np.inf)
    np.savez(tmp_path / "untyped.npz", x=np.zeros(2, jnp.bfloat16))
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    np.savez_compressed(damaged := tmp_path / "damaged.npz", x=np.random.default_rng(0).random(999))
    damaged.write_bytes(damaged.read_bytes()[:70] + b"\xff" * 60 + damaged.read_bytes()[130:])
    expected = {
        damaged: (2, "Cannot read"),
        tmp_path / "clean.npy": (0, "0 NaN, 0 Inf, 4 finite: min 1  max 4"),
        tmp_path / "both.npz": (1, "0 NaN, 4 Inf"),
        tmp_path / "untyped.npz": (2, "save them as float32"),
        tmp_path / "pickled.npy": (2, "Cannot read"),
        FORMAT_1: (1, "batch['x']  float32[8,4]"),
    }
    for path, (status, text) in expected.items():
        assert _cli.main(["inspect", str(path)]) == status
        assert text in "".join(capsys.readouterr())
