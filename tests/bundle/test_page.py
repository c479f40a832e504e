import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanguard
from nanguard import _cli
from tests.helpers import failure, sharded
from tests.watch import runs

pytestmark = pytest.mark.slow

LABEL = "<script>document.title = 'hacked'</script>"
LEAF = "<img src=x onerror=alert(1)>"


def step(state):
    grown = state[LEAF] * 1e4  # <b>culprit</b>
    return {LEAF: grown}


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    folder, values = tmp_path_factory.mktemp("bundles"), np.zeros((8, 16), np.float32)
    values[5, 4:7] = 1
    watched = nanguard.watch(jax.jit(step), name=LABEL, history=16, bundle_dir=folder)

    def train(state):
        while True:
            state = watched(state)

    return failure(train, {LEAF: sharded(values)}).report, next(folder.iterdir())


@pytest.mark.parametrize("form", ["file", "notebook"])
def test_the_page_shows_the_failure_and_markup_stays_text(form, browser, crashed, tmp_path):
    report, bundle = crashed
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    if form == "file":
        assert _cli.main(["report", str(bundle), "-o", str(tmp_path / "page.html")]) == 0
        page.goto((tmp_path / "page.html").as_uri())
    else:
        page.set_content(report._repr_html_())

    assert page.inner_text("h1") == f"Inf in {LABEL} at step 9"
    assert page.inner_text(".source mark").endswith("# <b>culprit</b>")
    assert "def step(state):" in page.inner_text(".source")
    assert page.inner_text(".leaves td") == f"return['{LEAF}']"
    assert "growing since step" in page.inner_text(".history")
    assert page.locator(".chart polyline").is_visible()
    assert page.locator("script, img, pre b").count() == 0
    assert len(requests) == (form == "file")

    frame, cells = (page.locator(part).bounding_box() for part in (".map", ".map rect.inf"))
    assert (cells["x"] - frame["x"]) / frame["width"] == pytest.approx(4 / 16)
    assert (cells["y"] - frame["y"]) / frame["height"] == pytest.approx(5 / 8)
    assert cells["width"] / frame["width"] == pytest.approx(3 / 16)


def test_the_trail_and_a_report_with_no_origin(browser):
    def two_lines(x):
        x = jnp.log(x)
        return x - x

    page = browser.new_page()
    page.set_content(nanguard.diagnose(two_lines, jnp.zeros((300, 2, 700)))._repr_html_())
    assert "sub" in page.inner_text(".trail")
    assert page.locator(".map rect.inf").count() == 32
    page.set_content(failure(nanguard.check_finite, np.nan, LABEL).report._repr_html_())
    assert LABEL in page.inner_text("h1")
    assert "Origin not found" in page.inner_text("article")


def test_a_divergence_leads_with_the_loss_and_its_onset(browser):
    def many_leaves(state, batch, rate):
        state, loss = runs.step(state, batch, rate)
        return {**state, "copies": [state["w"] * loss for _ in range(20)]}, loss

    step = nanguard.watch(jax.jit(many_leaves), history=50)
    page = browser.new_page()
    page.set_content(failure(runs.train, step, 200, hot=range(100, 200)).report._repr_html_())
    assert page.inner_text("article p").startswith("Cause: divergence, from step 101")
    chart = page.locator(".scalars-chart")
    assert (
        "log scale" in chart.text_content() and "1e" in chart.locator(".tick").last.text_content()
    )
    assert chart.locator(".onset").text_content().strip() == "onset, step 101"
    line, mark = (chart.locator(part).first.bounding_box() for part in ("polyline", ".onset path"))
    assert 0.9 < (mark["x"] - line["x"]) / line["width"] < 1
    assert page.locator(".leaves-chart").is_visible() and not page.locator(".leaves").is_visible()
    page.click("summary")
    assert page.locator(".leaves").is_visible()
