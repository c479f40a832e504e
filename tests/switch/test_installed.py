"""nanguard as users get it: installed in a clean environment, far from the checkout."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, marked_by_imports, run, script

PROGRAMS = Path(__file__).with_name("programs")
HEALTHY, FAILS_AT_2 = -1, 2

pytestmark = [pytest.mark.xdist_group("installed"), pytest.mark.slow]


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


def environment(folder, requirement, *others):
    versions = (f"{found.name}=={found.version}\n" for found in importlib.metadata.distributions())
    (pins := folder / "pins.txt").write_text("".join(set(versions)))
    uv("venv", "--python", sys.executable, folder / "venv")
    uv("pip", "install", "--python", folder / "venv", requirement, *others, "--constraint", pins)
    return lambda *arguments, **settings: run(
        *arguments, python=folder / "venv" / "bin" / "python", cwd=folder, **settings
    )


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", ROOT, "--out-dir", folder)  # by way of the source distribution
    return environment(folder, next(folder.glob("*.whl")), "flax", "optax", "equinox", "pytest")


def assert_readme_runs(python):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    result = python("-c", code)
    assert "NumericalInstabilityException" in result.stderr
    assert "Origin   log" in result.stderr


def test_the_readme_runs_from_a_wheel(from_wheel):
    assert_readme_runs(from_wheel)
    files = from_wheel("-c", "import importlib.metadata as m; print(*m.files('nanguard'))").stdout
    assert {"nanguard/py.typed", "nanguard/_render/templates/report.css"} <= set(files.split())


def test_the_readme_runs_from_a_git_url(tmp_path):
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        subprocess.run(["git", *command], cwd=clone, check=True, capture_output=True)
    assert_readme_runs(environment(tmp_path, f"git+{clone.as_uri()}"))


@pytest.mark.parametrize(
    "program",
    [marked_by_imports(PROGRAMS / f"{x}.py") for x in ("plain_jax", "with_nnx", "with_equinox")],
    ids=lambda program: program.stem,
)
def test_an_unmodified_script_stops_at_the_right_line(program, from_wheel):
    result = from_wheel(program, FAILS_AT_2, NANGUARD=1)
    assert result.returncode == 1
    assert "in step at step 2" in result.stderr
    assert re.search(r"\d+ \| .*# culprit", result.stderr)

    guarded, bare = (from_wheel(program, HEALTHY, NANGUARD=x) for x in (" Yes", ""))
    assert (guarded.returncode, guarded.stdout) == (0, bare.stdout)
    assert re.fullmatch(r"nanguard.started: Guarding step: .*\n", guarded.stderr)


@pytest.mark.parametrize(("value", "loaded"), [("", []), ("1", ["_nanguard_startup"])])
def test_the_hook_waits_for_jax(value, loaded, from_wheel):
    code = "import sys; print(list({'_nanguard_startup', 'nanguard', 'jax'} & set(sys.modules)))"
    assert from_wheel("-c", code, NANGUARD=value).stdout == f"{loaded}\n"


def test_the_pytest_plugin(from_wheel, tmp_path):
    suite = script(
        tmp_path,
        """
        import sys, pytest
        JAX_WAS_LOADED = "jax" in sys.modules
        import jax, jax.numpy as jnp
        step = jax.jit(lambda x: jnp.log(x))

        def test_guarded():
            step(-1.0)

        @pytest.mark.no_nanguard
        def test_opted_out():
            step(-1.0)

        def test_lazy(request):
            assert JAX_WAS_LOADED == request.config.getoption("nanguard")
        """,
        "test_suite.py",
    )
    assert "3 passed" in from_wheel("-m", "pytest", "--strict-markers", suite).stdout
    out = from_wheel("-m", "pytest", "--nanguard", suite).stdout
    assert "1 failed, 2 passed" in out
    assert "Origin   log, at test_suite.py:5" in out
