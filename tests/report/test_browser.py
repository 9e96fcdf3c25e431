"""The page in Chromium, which scripts/install-system-packages installs."""

import shutil

import pytest
from playwright import sync_api as playwright

from tests.report.contents import made_up, metric
from tunecli.report.page import render

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.needs("Chromium on the PATH", bool(CHROMIUM))

MARKUP = """</p></title></style>"'><script>document.title = 1</script><img src=x.png><b>{{ 7 * 7 }} &amp;"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def opened(browser, tmp_path):
    """Opens the runs' page, and afterwards checks that it asked for nothing else and logged no error."""
    path, seen = tmp_path / "report.html", []
    with browser.new_page(offline=True) as page:
        page.on("request", lambda request: seen.append(request.url))
        page.on("console", lambda message: seen.append(message.text))

        def open_page(runs, width=1200):
            path.write_text(render(runs), encoding="utf-8")
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(path.as_uri())
            return page

        yield open_page
    assert seen == [path.as_uri()]


def with_text(text, name, **keys):
    """A run that has `text` wherever a user's can be."""
    run = made_up(
        name,
        metrics={"loss": metric(2, 0.5), text: metric(0.1, 0.2, "too few rows to tell")},
        rows=[{"input": text, "expected": text, "base": text + "!", "tuned": text, "source": text, "line": 1}],
        confusions=[{"expected": text, "answer": text, "rows": 2}],
        warnings=[text],
        **keys,
    )
    run.config["data"]["system"] = run.record.stop_reason = f"{name} {text}"
    run.lines[1][text] = 1.0
    run.statistics["labels"] = {text: 150, "other": 50}
    return run


def test_users_text_stays_text(opened):
    page = opened([with_text(MARKUP, MARKUP), with_text(MARKUP, "other")])
    assert page.locator("script, img").count() == 0
    assert page.title() == f"{MARKUP} vs other · fine-tuning report"
    assert page.locator(".row").first.locator(".text").all_inner_texts() == [MARKUP, MARKUP, MARKUP + "!", MARKUP]


@pytest.mark.parametrize("width", [1200, 360])
def test_nothing_overflows_and_answers_stand_side_by_side_where_there_is_room(opened, width):
    page = opened([with_text("unbroken" * 40, name) for name in ("first" * 12, "second")], width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    cut = "cards => cards.filter(card => card.scrollWidth > card.clientWidth).map(card => card.outerHTML)"
    assert page.locator(".card:not(.scrolls)").evaluate_all(cut) == []
    base, tuned = (page.locator(f".row .{side}").first.bounding_box() for side in ("base", "tuned"))
    assert (base["y"] == tuned["y"], base["x"] == tuned["x"]) == (width > 700, width < 700)


def test_curves_overlay_in_their_own_colours_on_one_scale(opened):
    page = opened([made_up("short", steps=100), made_up("long", steps=140)])
    curves = page.locator('[data-figure="loss"] path.training')
    short, long = curves.evaluate_all("paths => paths.map(path => path.getBoundingClientRect().width)")
    assert long > 400
    assert short / long == pytest.approx(99 / 139, abs=0.01)
    assert len(set(curves.evaluate_all("paths => paths.map(path => getComputedStyle(path).stroke)"))) == 2


def test_a_runs_figures_unfold_on_a_click(opened):
    folded = opened([made_up("first"), made_up("second")]).locator("#verdict details").last
    assert not folded.locator(".headline").is_visible()
    folded.locator("summary").click()
    assert folded.locator(".headline").inner_text() == "Better than the base"
