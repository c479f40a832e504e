"""The programs of the compatibility table. None of them imports nanguard."""

from pathlib import Path

import pytest

from tests.helpers import ROOT, run

PROGRAMS = sorted(Path(__file__).with_name("table").glob("*.py"))
programs = pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)


@programs
def test_the_healthy_version_prints_what_it_prints_bare(program):
    bare, guarded = run(program), run(program, NANGUARD=1)
    assert (bare.returncode, guarded.returncode) == (0, 0), guarded.stderr[-3000:]
    assert guarded.stdout == bare.stdout
    assert "Guarding" in guarded.stderr


@programs
def test_the_faulty_version_stops_at_the_right_line(program):
    done = run(program, "faulty", NANGUARD=1)
    lines = program.read_text().splitlines()
    (number,) = (i for i, line in enumerate(lines, 1) if line.endswith("# culprit"))
    assert done.returncode == 1
    assert f"{number} | {lines[number - 1].strip()}" in done.stderr, done.stderr[-3000:]


def test_the_docs_list_each_program():
    page = (ROOT / "docs" / "switch.md").read_text()
    assert [program.name for program in PROGRAMS if program.name not in page] == []
