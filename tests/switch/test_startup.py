"""The start-up hook and `nanguard run`, from this editable install."""

import pytest

from tests.helpers import run, script
from tests.switch.test_installed import FAILS_AT_2, PROGRAMS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("first", ["jax", "jax.numpy", "nanguard", "optax"])
def test_the_hook_works_whatever_is_imported_first(first):
    code = f"import {first}, jax; jax.jit(lambda x: x / x)(0.0)"
    assert "Origin   div" in run("-c", code, NANGUARD="on").stderr


@pytest.mark.framework
def test_libraries_that_hold_inf_on_purpose_run_unchanged():
    guarded, bare = (run(PROGRAMS / "with_libraries.py", NANGUARD=value) for value in (1, 0))
    assert guarded.returncode == 0, guarded.stderr
    assert guarded.stdout == bare.stdout
    assert "Guarding minimise" in guarded.stderr


def test_a_run_in_which_nothing_was_guarded_says_so():
    result = run("-c", "import jax; jax.numpy.log(0.0)", NANGUARD=1)
    assert result.returncode == 0
    assert "nothing was guarded" in result.stderr


def test_a_bad_value_stops_the_program_with_the_choices():
    for command, status in ((["-c", "import jax"], 1), (["-m", "nanguard", "knobs"], 2)):
        result = run(*command, NANGUARD="ture")
        assert result.returncode == status
        assert "1/true/on/yes" in result.stderr


@pytest.mark.parametrize("target", [["plain_jax.py"], ["-m", "plain_jax"]])
def test_nanguard_run(target):
    result = run("-m", "nanguard", "run", *target, FAILS_AT_2, cwd=PROGRAMS)
    assert (result.returncode, len(result.stdout.splitlines())) == (1, 2)
    assert "# culprit" in result.stderr


def test_nanguard_run_passes_arguments_and_the_status_through(tmp_path):
    script(tmp_path, "STATUS = 7", "sibling.py")
    program = script(tmp_path, "import sys, sibling; print(sys.argv[1:]); sys.exit(sibling.STATUS)")
    result = run("-m", "nanguard", "run", program, "--help", "-m", "--", "x")
    assert (result.returncode, result.stdout) == (7, "['--help', '-m', '--', 'x']\n")
