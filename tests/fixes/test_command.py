"""`nanguard fix`."""

import sys
from pathlib import Path

import numpy as np
import pytest

import nanguard
from nanguard import _cli
from tests.fixes.mending import imported, load
from tests.helpers import failure

pytestmark = pytest.mark.slow


@pytest.fixture
def crash(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def crashed(formula, x):
        module = load(tmp_path, f"@jax.jit\ndef f(x):\n    return {formula}\n")
        failure(nanguard.watch(module.f, bundle_dir=tmp_path / "crashes"), np.float32(x))
        (bundle,) = (tmp_path / "crashes").iterdir()
        return Path(module.__file__), ["fix", str(bundle), "--fn", f"{module.__file__}:f"]

    return crashed


def test_only_apply_writes_and_the_file_keeps_its_mode(crash, capsys):
    path, command = crash("jnp.log(jax.nn.softmax(x))", [0, 200])
    path.chmod(0o750)
    before = path.read_bytes()
    capsys.readouterr()
    assert (_cli.main(command), path.read_bytes()) == (1, before)
    assert capsys.readouterr().out.startswith("--- ")
    assert (_cli.main([*command, "--apply"]), path.stat().st_mode & 0o777) == (0, 0o750)
    assert imported(path).f(np.float32([0, 200]))[0] == -200
    assert _cli.main(command) == 0


def test_a_chosen_value_is_written_only_on_request(crash, capsys):
    path, command = crash("x / x.sum()", [0, 0])
    before = path.read_bytes()
    assert (_cli.main([*command, "--apply"]), path.read_bytes()) == (1, before)
    assert "--apply --inexact" in capsys.readouterr().err
    assert _cli.main([*command, "--inexact"]) == 2
    assert _cli.main([*command, "--apply", "--inexact"]) == 0
    assert imported(path).f(np.zeros(2)).tolist() == [0, 0]


def test_a_file_that_is_saved_meanwhile_is_not_overwritten(crash, capsys, monkeypatch):
    path, command = crash("jnp.log(jax.nn.softmax(x))", [0, 200])
    replayed = _cli._replayed

    def with_a_save(*args, **options):
        report = replayed(*args, **options)
        path.write_text("# newer work\n")
        return report

    monkeypatch.setattr(_cli, "_replayed", with_a_save)
    assert (_cli.main([*command, "--apply"]), path.read_text()) == (2, "# newer work\n")
    assert "has changed since" in capsys.readouterr().err


def test_with_no_fix_it_prints_the_report_and_the_reason(crash, capsys):
    _, command = crash("jnp.sqrt(x)", [-3, 1])
    assert _cli.main([*command, "--apply"]) == 1
    assert "No rule fits this fault (outside_domain)" in capsys.readouterr().out
