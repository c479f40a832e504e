import json
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard._bundle import archive
from tests import training
from tests.helpers import (
    BAD,
    GOOD,
    assert_blames_culprit,
    assert_same_bits,
    failure,
    logarithm,
    script,
    sharded,
)

FORMAT_1 = Path(__file__).with_name("format-1.nanguard")
STEP = jax.jit(logarithm)


def crash(folder, fn, *args, options=None, **kwargs):
    error = failure(nanguard.watch(fn, bundle_dir=folder, **options or {}), *args, **kwargs)
    (path,) = Path(folder).iterdir()
    assert str(path) in error.__notes__[0]
    return path


def test_a_bundle_holds_the_whole_failure(tmp_path):
    step = nanguard.watch(jax.jit(training.step, donate_argnums=0), bundle_dir=tmp_path)
    error = failure(training.train, step, 9, poisoned={4})
    (path,) = tmp_path.iterdir()
    bundle = nanguard.load_bundle(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert bundle.report == error.report
    assert_same_bits(bundle.inputs, error.inputs)
    assert bundle.operands[0][3] == 0
    assert "= log" in bundle.jaxpr
    assert bundle.replay().arrays == error.report.arrays
    assert_blames_culprit(bundle.replay(training.step))
    assert bundle.replay(lambda state, batch: training.step(state, {"x": batch["x"] + 1})) is None


def test_every_kind_of_leaf_round_trips_bit_for_bit(tmp_path):
    names = "bfloat16 float16 float32 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu"
    noise = np.random.default_rng(0).bytes(24)
    leaves = {
        name: jnp.asarray(np.frombuffer(noise, jnp.dtype(name)))
        for name in [*names.split(), "complex64", "int8", "uint32"]
    }
    leaves |= {
        "four bits": [jnp.array([-3, 2], jnp.int4), jnp.array([1.5], jnp.float4_e2m1fn)],
        "keys": [jax.random.split(jax.random.key(1)), jax.random.key(2, impl="rbg")],
        "numpy": (np.arange(6.0).reshape(2, 3).T, np.float32(2), np.array([True])),
        "python": [1, 2.5, True, None],
        "empty": jnp.zeros((0, 3)),
        "sharded": sharded(np.arange(8, dtype=np.float32)),
        "weak": jnp.asarray(1.0),
    }
    path = crash(tmp_path, jax.jit(lambda x, *, rest: logarithm(x)), BAD, rest=leaves)
    bundle = nanguard.load_bundle(path)
    loaded = bundle.inputs[1]["rest"]
    assert_same_bits(loaded, leaves)
    assert loaded["sharded"].sharding == leaves["sharded"].sharding
    assert loaded["weak"].weak_type
    assert bundle.replay() is not None


def test_float64_keeps_its_bits_where_x64_is_off(tmp_path):
    with jax.enable_x64(True):
        x = jnp.array([-1e-300])
        path = crash(tmp_path, STEP, x)
    bundle = nanguard.load_bundle(path)
    assert_same_bits(bundle.inputs[0][0], x)
    assert bundle.replay().arrays[0].dtype == "float64"


def test_static_arguments_and_boundaries_are_replayed(tmp_path):
    step = jax.jit(lambda x, mode: jnp.argmax(logarithm(x)), static_argnums=1)
    bundle = nanguard.load_bundle(crash(tmp_path, step, BAD, "train", options={"at": "ops"}))
    assert bundle.inputs[0][1] == "train"
    assert_blames_culprit(bundle.replay())
    assert_blames_culprit(bundle.replay(step))


def test_the_format_1_fixture_from_the_oldest_jax_opens_and_replays():
    bundle = nanguard.load_bundle(FORMAT_1)
    (state, batch), _ = bundle.inputs
    assert bundle.report.environment["jax"] == "0.10.2"
    assert (bundle.report.step, bundle.report.origin.primitive) == (2, "log")
    assert_same_bits(batch, training.batch(2, poisoned=True))
    assert state["opt"][0].count == 2
    assert bundle.operands[0][3] == 0
    assert [a.path for a in bundle.replay().arrays] == [a.path for a in bundle.report.arrays]
    assert_blames_culprit(bundle.replay(training.step))


def test_a_name_cannot_leave_the_folder(tmp_path):
    path = crash(tmp_path / "bundles", STEP, BAD, options={"name": "../../etc/\0step"})
    assert path.parent == tmp_path / "bundles"
    assert path.name.startswith("etc_step-")


def test_old_bundles_are_pruned_and_other_files_left(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MOST_BUNDLES", 2)
    (tmp_path / "keep.nanguard").touch()
    step = nanguard.watch(STEP, bundle_dir=tmp_path)
    for _ in range(4):
        failure(step, BAD)
    assert (tmp_path / "keep.nanguard").exists()
    assert {nanguard.load_bundle(path).report.step for path in tmp_path.glob("log*")} == {2, 3}


def test_inputs_over_the_limit_are_left_out_and_the_report_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("NANGUARD_BUNDLE_LIMIT_MB", "1")
    path = crash(tmp_path, STEP, np.tile(BAD, 100_000))
    bundle = nanguard.load_bundle(path)
    assert path.stat().st_size < 1 << 20
    assert bundle.inputs is None
    assert_blames_culprit(bundle.report)
    with pytest.raises(nanguard.NanguardError, match="NANGUARD_BUNDLE_LIMIT_MB=1"):
        bundle.replay()


@pytest.mark.parametrize("obstacle", ["not a folder", "nearly full", "fails mid-write"])
def test_a_bad_disk_costs_only_the_bundle(obstacle, tmp_path, monkeypatch, caplog):
    folder = tmp_path / "bundles"
    if obstacle == "not a folder":
        folder.touch()
    elif obstacle == "nearly full":
        monkeypatch.setattr(archive, "_SPARE_DISK", shutil.disk_usage(tmp_path).total)
    else:
        monkeypatch.setattr(os, "fsync", lambda descriptor: os.write(-1, b""))
    assert_blames_culprit(failure(nanguard.watch(STEP, bundle_dir=folder), BAD).report)
    assert "wrote no bundle" in caplog.text
    assert list(tmp_path.glob("*/*")) == []


@pytest.mark.slow
def test_a_kill_during_a_write_never_leaves_a_half_bundle_that_opens(tmp_path):
    writer = script(
        tmp_path,
        """
        import sys, jax, jax.numpy as jnp, nanguard
        step = nanguard.watch(jax.jit(lambda x, ballast: jnp.log(x)), bundle_dir=sys.argv[1])
        while True:
            try:
                step(-1.0, jnp.arange(5_000_000))
            except FloatingPointError:
                pass
        """,
    )
    rng, cut_short = random.Random(0), 0
    for attempt in range(6):
        folder = tmp_path / str(attempt)
        process = subprocess.Popen([sys.executable, writer, folder], stderr=subprocess.DEVNULL)
        while len(list(folder.glob("*"))) < 2 and process.poll() is None:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.004 * attempt))
        process.send_signal(signal.SIGKILL)
        process.wait()
        for path in folder.iterdir():
            try:
                ballast = nanguard.load_bundle(path).inputs[0][1]
            except nanguard.NanguardError:
                assert path.name.startswith(".nanguard-partial-")
                cut_short += 1
            else:
                np.testing.assert_array_equal(ballast, np.arange(5_000_000))
    assert cut_short


def edited(folder, edit, extra=None):
    with zipfile.ZipFile(FORMAT_1) as source:
        files = {name: source.read(name) for name in source.namelist()}
    manifest = json.loads(files["manifest.json"])
    edit(manifest)
    files |= {"manifest.json": json.dumps(manifest), **(extra or {})}
    with zipfile.ZipFile(folder / "edited.nanguard", "w", zipfile.ZIP_DEFLATED) as target:
        for name, data in files.items():
            target.writestr(name, data)
    return folder / "edited.nanguard"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format=2), "newer"),
        (lambda manifest: manifest.pop("kind"), "not a nanguard bundle"),
        (lambda manifest: manifest.update(report=[]), "damaged"),
        (lambda manifest: manifest["arrays"][0].update(shape=[10**12]), "damaged"),
        (lambda manifest: manifest["arrays"][0].update(dtype="object"), "damaged"),
    ],
)
def test_a_bad_manifest_is_refused(edit, message, tmp_path):
    with pytest.raises(nanguard.NanguardError, match=message):
        nanguard.load_bundle(edited(tmp_path, edit))


def test_truncated_foreign_missing_and_oversized_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("NANGUARD_BUNDLE_LIMIT_MB", "1")
    (tmp_path / "cut").write_bytes(FORMAT_1.read_bytes()[:-100])
    np.savez(tmp_path / "other.npz", x=GOOD)
    expected = {
        tmp_path / "cut": "truncated",
        tmp_path / "other.npz": "not a nanguard bundle",
        tmp_path / "absent": "No such file",
        edited(tmp_path, dict, {"padding": bytes(70 << 20)}): "too large",
    }
    for path, message in expected.items():
        with pytest.raises(nanguard.NanguardError, match=message):
            nanguard.load_bundle(path)


def test_opening_imports_and_calls_nothing(tmp_path):
    def name_other_code(manifest):
        nodes = [
            {"module": "this", "class": "s", "fields": {}},
            {"module": "builtins", "class": "SystemExit", "fields": {"code": {"value": 3}}},
            {"code": "exit", "library": "sys", "global": "exit", "method": None},
        ]
        manifest["arguments"]["tree"]["tuple"][0] = {"tuple": nodes}

    unloaded, loaded, code = nanguard.load_bundle(edited(tmp_path, name_other_code)).inputs[0]
    assert "this" not in sys.modules
    assert (unloaded, loaded) == ({}, {"code": 3})
    assert code is not sys.exit


@pytest.mark.parametrize("scheme", ["memory:/", "file://", "simplecache::file://"])
@pytest.mark.parametrize("spelling", [str, Path], ids=["str", "Path"])
def test_bundles_go_to_a_url_and_are_pruned_there(scheme, spelling, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MOST_BUNDLES", 2)
    monkeypatch.chdir(tmp_path)
    url = f"{scheme}{tmp_path}/crashes"
    step = nanguard.watch(STEP, bundle_dir=spelling(url))
    *_, error = [failure(step, BAD) for _ in range(3)]
    system, folder = fsspec.url_to_fs(url)
    assert len(system.ls(folder)) == 2
    assert os.listdir() == ([] if "memory" in scheme else ["crashes"])
    location = error.__notes__[0].removeprefix("Crash bundle: ")
    assert nanguard.load_bundle(location).report == error.report


def test_a_url_that_cannot_be_served_is_refused(monkeypatch):
    with pytest.raises(nanguard.NanguardError, match="Protocol not known: nosuch"):
        nanguard.watch(STEP, bundle_dir="nosuch://bucket")
    with pytest.raises(nanguard.NanguardError, match="only a local path"):
        nanguard.sinks.JsonLines("memory://events.jsonl")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(nanguard.NanguardError, match="`remote` extra"):
        nanguard.watch(STEP, bundle_dir="memory://crashes")
    monkeypatch.setenv("NANGUARD_LOG", "memory://events.jsonl")
    with pytest.raises(nanguard.NanguardError, match="not a URL"):
        nanguard.watch(STEP)
