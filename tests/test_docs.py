"""Runs every code block of every page, in a folder of its own.

A page's `python` blocks make one program, and `output` blocks are what it prints. A block marked
`file=` is saved first. Each line of an `sh` block must exit as its comment says.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nanguard._diagnosis.fixes import catalogue
from tests.helpers import ROOT, marked_by_imports, run

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"^```(\w*)(?: file=(\S+))?\n(.*?)^```$", page.read_text(), re.M | re.S)


def run_shell_line(line, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path}
    result = subprocess.run(line, shell=True, cwd=folder, env=environment, capture_output=True)
    assert result.returncode == int(re.search(r"# exits (\d)", line)[1]), (line, result.stderr)


@pytest.mark.parametrize(
    "page", [marked_by_imports(p) for p in PAGES[1:] if blocks(p)], ids=lambda page: page.name
)
def test_the_code_runs_and_prints_what_the_page_shows(page, tmp_path):
    parts = {"python": "", "output": ""}
    for language, file, text in blocks(page):
        if file:
            (tmp_path / file).write_text(text)
        elif language == "sh":
            for line in text.splitlines():
                run_shell_line(line, tmp_path)
        elif language != "text":
            parts[language] += text
    (tmp_path / "example.py").write_text(parts["python"])
    result = run("example.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, parts["output"]), result.stderr


def test_the_readme_shows_its_real_exception_and_real_make_targets(tmp_path):
    commands, code, shown = (text for _, _, text in blocks(PAGES[0]))
    (tmp_path / "example.py").write_text(code)
    assert run("example.py", cwd=tmp_path).stderr.endswith(shown)
    for target in re.findall(r"^make (\w+)", commands, re.M):
        assert run("--dry-run", target, python="make").returncode == 0


@pages
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def catalogue_table():
    rows = ["| Rule | Exact | What it does | It writes, for example |", "|---|---|---|---|"]
    for rule in catalogue.RULES:
        form = str(rule.forms[rule.name == "log-space"]).replace("|", "\\|")
        exact = "yes" if rule.is_exact else "no"
        rows.append(f"| `{rule.name}` | {exact} | {rule.explanation} | {form} |")
    return "\n".join(rows) + "\n"


def test_the_manual_lists_the_catalogue():
    assert (ROOT / "docs/fixes.md").read_text().endswith(catalogue_table())
