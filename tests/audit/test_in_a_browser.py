import jax
import jax.numpy as jnp
import pytest

import nanguard

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


def model(x):
    for name, gain in (("calm", 2.0), (MARKUP, 1e5)):
        with jax.named_scope(name):
            x = x * gain  # <b>gain</b>
    return x


def test_the_page_has_the_conclusion_the_table_and_each_layers_range(browser):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.set_content(nanguard.audit(model, jnp.array([1.0, 3.0]))._repr_html_())

    assert "would overflow" in page.inner_text(".conclusion")
    worst = page.locator("table.lines tr").nth(1).inner_text()
    assert MARKUP in worst and "float16" in worst and "<b>gain</b>" in worst
    assert (page.locator("img, script, td b").count(), requests) == (0, [])

    def right_end(element):
        box = element.bounding_box()
        return box["x"] + box["width"]

    limit = right_end(page.locator("[data-dtype=float16] path"))
    calm, wild = (page.locator(".span", has_text=x).locator("rect") for x in ("calm", MARKUP))
    assert right_end(calm) < limit < right_end(wild)
