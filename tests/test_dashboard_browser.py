"""The dashboard and the report in headless Chromium."""

import pytest
from made_up import correct, raced
from playwright.sync_api import expect
from shown_sessions import MARKUP, Writer, source
from world import run

from autokernel.bench.browser import chromium, find_chromium, running_dashboard
from autokernel.core.evaluation import Evaluation

pytestmark = pytest.mark.skipif(find_chromium() is None, reason="needs Chromium")
PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser):
    """Fails its test on an error in a script, and on any request that leaves this machine."""
    with browser.new_context(viewport={"width": 1300, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        tab, faults = context.new_page(), []
        own = ("http://127.0.0.1:", "file:", "data:")
        tab.on("pageerror", faults.append)
        tab.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        tab.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        yield tab
    assert not faults


@pytest.fixture(scope="module", params=["dashboard", "report"])
def address(request, tmp_path_factory):
    """Of a finished session, with markup wherever a model or a user can put text."""
    writer = Writer(tmp_path_factory.mktemp("shown") / "session", llm="openai/model", name=f"matmul{MARKUP}")
    first = writer.candidate(source(4, MARKUP), correct(5))
    writer.candidate(source(8, MARKUP), correct(2), parent=first, advice=MARKUP)
    writer.candidate(source(3), Evaluation(stage="edges", reason=MARKUP), parent=first, advice="Try 3.")
    writer.finish(raced(10), writer.candidate(source(1), correct(9), hotspot="softmax"))
    if request.param == "dashboard":
        with running_dashboard(writer.path) as address:
            yield address
    else:
        run("report", writer.path, "--html", writer.path / "report.html")
        yield (writer.path / "report.html").as_uri()


def point_at(tab, point):
    """Plotly lays a sheet over its points, which takes the mouse."""
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    tab.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(tab.locator(".hovertext")).to_be_visible()


def test_clicks_lead_from_a_hotspot_to_a_diff(tab, address):
    tab.goto(address)
    expect(tab.locator("h1")).to_have_text("2.00x faster")
    expect(tab.locator(".chart.drawn")).to_have_count(2)
    tab.locator("#hotspots").get_by_role("link", name="matmul").click()
    tab.locator("#archive").get_by_role("link", name="5.00x").click()
    expect(tab.locator("#diff .removed td")).to_have_text(["const int tile = 4;"])
    expect(tab.locator("#diff .added td")).to_have_text(["const int tile = 8;"])
    tab.go_back()
    point_at(tab, tab.locator("#family-tree.drawn .scatterlayer .point").last)
    tab.mouse.down()
    tab.mouse.up()
    expect(tab.locator("h1")).to_have_text("Candidate 3 rejected")
    expect(tab.locator("#stages .failed")).to_have_text("edges failed")
    tab.goto(f"{address}#candidate/99")
    expect(tab.locator("h1")).to_have_text("No such page")


def test_markup_stays_text(tab, address):
    def shows_as_text(*places):
        for place in places:
            expect(tab.locator(place)).to_contain_text(MARKUP)
        assert tab.locator("#page :is(script, img)").count() == 0 and tab.evaluate("window.ran") is None

    tab.goto(address)
    point_at(tab, tab.locator("#roofline.drawn .scatterlayer .point").first)
    shows_as_text("#hotspots", "#stayed", ".hovertext")
    tab.goto(f"{address}#hotspot/matmul")
    shows_as_text("#candidates", "h1")
    tab.goto(f"{address}#candidate/3")
    shows_as_text("#reason")
    tab.goto(f"{address}#candidate/2")
    shows_as_text(
        "#source tr:nth-child(3)", "#source tr:nth-child(6)", "#diff", "#advice", "#prompt-1", "#reply-1"
    )
    tab.locator("#call-1 summary").click()
    tab.get_by_role("link", name="the system prompt").click()
    expect(tab.locator("h2")).to_have_text(["The coder's system prompt"])
    shows_as_text("pre")


def test_the_dashboard_follows_a_run(tab, tmp_path):
    writer = Writer(tmp_path / "session", llm="openai/model")
    writer.candidate(source(4), correct(5))
    with running_dashboard(writer.path) as address:
        with writer.folder.locked():
            tab.goto(address)
            expect(tab.locator("#state")).to_have_text("running")
            expect(tab.locator("h1")).to_have_text("No result yet")
            expect(tab.locator("#progress .scatterlayer .point")).to_have_count(2)
            best = writer.candidate(source(8), correct(2), parent=1, advice="Widen the tile.")
            writer.finish(raced(10), best)
            expect(tab.locator("h1")).to_have_text("2.00x faster")
            expect(tab.locator("#progress .scatterlayer .point")).to_have_count(3)
            expect(tab.locator("#hotspots")).to_contain_text("5.00x")
            expect(tab.locator("#spent")).to_contain_text("$0.25")
            tab.locator("#rounds summary").click()
            height = tab.evaluate("scrollY")
        expect(tab.locator("#state")).to_have_text("finished")
        expect(tab.locator("#rounds-table")).to_be_visible()
        assert tab.evaluate("scrollY") == height > 0
    expect(tab.locator("#trouble")).to_contain_text("does not answer")
