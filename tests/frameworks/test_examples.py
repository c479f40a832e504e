import re

import pytest

from benchmarks import spikes
from tests.helpers import run


def test_the_demo_learns_fails_on_the_right_line_and_its_bundle_replays(tmp_path):
    faulty, fixed = run("examples/digits.py", "--bundle-dir", tmp_path).stdout.split("diff applied")
    assert float(re.search(r"step  100 .* ([\d.]+)%", faulty)[1]) > 85
    assert "| log_probabilities = jnp.log(jax.nn.softmax(logits))" in faulty
    assert "+    log_probabilities = jax.nn.log_softmax(logits)" in faulty
    assert float(re.search(r"step 3000 .* ([\d.]+)%", fixed)[1]) > 95
    replay = "-m", "nanguard", "replay", next(tmp_path.iterdir()), "--fn"
    assert run(*replay, "examples.digits:train_step").returncode == 1


def test_distilgpt2_with_left_padding_blames_the_softmax():
    result = run("-m", "examples.gpt2_padding")
    assert "| weights = jax.nn.softmax(" in result.stdout, result.stderr
    assert "(scope h.0)" in result.stdout
    assert "With a finite mask" in result.stdout


def test_audit_explains_the_float16_gap_and_the_fix_closes_it():
    out = run("-m", "examples.gpt2_float16").stdout
    exact, broken, mended = map(float, re.findall(r"^float\d\d loss.*: ([\d.]+)$", out, re.M))
    worst = next(line for line in out.splitlines() if line.startswith("gpt2.py"))
    assert "variance = (centred**2)" in worst
    assert " Inf " in worst
    assert broken - exact > 0.1
    assert mended == pytest.approx(exact, abs=0.02)


def test_rollback_saves_a_run_that_is_ruined_without_it(tmp_path):
    result = run("examples/blow_up.py", "--picture", tmp_path / "curves.png")
    clean, bare, if_finite, saved = map(float, re.findall(r" ([\d.]+)  \(", result.stdout))
    assert min(bare, if_finite) > 1.3 * clean and saved < 1.03 * clean
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", spikes.RUNS)
def test_a_healthy_run_of_5000_steps_raises_no_spike(name):
    losses, alarms = spikes.train(spikes.RUNS[name])
    assert alarms == set() and sum(losses[-100:]) < sum(losses[:100]) / 10


def test_from_float32_alone_audit_names_the_layers_of_t5_that_overflow_float16():
    result = run("-m", "examples.t5_float16")
    predicted, measured = re.findall(r"^(?:Predicted|Measured): (.*)", result.stdout, re.M)
    assert predicted == measured == "weights['encoder'][6] weights['encoder'][7]", result.stderr


def test_widening_distilgpt2s_listed_lines_by_hand_gives_the_promised_error():
    result = run("-m", "examples.gpt2_bfloat16")
    listed = re.findall(r"^Widen: (.*)", result.stdout, re.M)
    assert listed == ['logits = x @ weights["wte.weight"].T', "return jax.nn.softmax(logits)"]
    before, promised, by_hand = map(float, re.findall(r": +([\d.]+)%$", result.stdout, re.M))
    assert promised == pytest.approx(by_hand, rel=0.1) and promised < before / 3


def test_the_sweep_finds_gimbal_lock_and_passes_a_sound_loss():
    out = run("-m", "examples.sweep", "*rpy*", "*binary_cross_entropy").stdout
    assert "jaxlie.SO3.as_rpy_radians: return['gradient'] fails if wxyz" in out
    assert out.endswith("1 of 2 functions fail\n")
