"""The pages in headless Chromium."""

import shutil

import pytest
import reported

playwright = pytest.importorskip("playwright.sync_api")

PHONE = {"width": 320, "height": 640}
# Whatever reaches past the screen's edges, chart labels included, unless it is in a box that scrolls.
_STRAYS = """() => {
  document.querySelectorAll("details").forEach(details => details.open = true);
  const strays = [...document.querySelectorAll("body *:not(.scroll *)")].filter(element => {
    const box = element.getBoundingClientRect();
    return box.width && (box.left < 0 || box.right > innerWidth);
  });
  return [document.documentElement.scrollWidth - innerWidth, strays.map(element => element.outerHTML.slice(0, 200))];
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def unguarded(browser):
    """With the page's own security policy off, so that escaping alone is tested."""
    return browser.new_page(viewport=PHONE, bypass_csp=True, offline=True)


@pytest.fixture
def page(browser):
    with browser.new_context(offline=True) as context:
        yield context.new_page()


def column(frame, number):
    return frame.locator(f".sortable > tbody > tr:first-child > td:nth-child({number})").all_inner_texts()


@pytest.mark.parametrize("build", reported.OUTCOMES)
def test_text_stays_text_and_fits_a_phone(unguarded, report_of, build):
    address = report_of(build).path.as_uri()
    asked = []
    unguarded.on("request", lambda request: asked.append(request.url))

    unguarded.goto(address)

    assert unguarded.evaluate("[window.ran, document.scripts.length, !!document.getElementById('x')]") == [
        None,
        1,
        False,
    ]
    assert asked == [address]
    assert unguarded.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert unguarded.evaluate(_STRAYS) == [0, []]
    if build in (reported.sampled, reported.pictures, reported.audit, reported.chord):
        assert reported.MARKUP in unguarded.inner_text("main")
    if build in (reported.sampled, reported.pictures):
        assert reported.MARKUP in "".join(unguarded.locator("svg circle title").all_text_contents())


def test_markup_that_got_in_would_be_seen_by_that_test_and_stopped_by_the_policy(unguarded, page, report_of, tmp_path):
    (path := tmp_path / "page.html").write_text(report_of(reported.passed).html + reported.MARKUP, "utf-8")

    for tab in (unguarded, page):
        tab.goto(path.as_uri())

    assert (unguarded.evaluate("window.ran"), page.evaluate("window.ran")) == (1, None)


def test_an_audit_sorts_by_number_and_by_text(page, report_of):
    page.goto(report_of(reported.audit).path.as_uri())
    assert column(page, 3) == ["✓ PASS"] * 3 + ["✕ FAIL"] * 2

    def sorted_by(heading, number):
        page.get_by_role("button", name=heading).click()
        return column(page, number)

    assert sorted_by("latent", 1) == ["0", "1", "2", "10", "100"]
    assert sorted_by("latent", 1) == ["100", "10", "2", "1", "0"]
    assert sorted_by("label", 2) == [reported.MARKUP, "bird", "dog", "fish", "horse"]
    effects = [float(text.replace("\N{MINUS SIGN}", "-")) for text in sorted_by("effect", 5)]
    assert effects == sorted(effects, reverse=True)
    for _ in range(2):  # the labels that failed on their own have no controls
        assert [bool(text) for text in sorted_by("controls as good", 7)] == [True] * 3 + [False] * 2
    assert page.locator("[aria-sort]").all_inner_texts() == ["controls as good"]


def test_a_notebook_and_the_page_keep_their_own_styles(page, report_of):
    style = "<style>h1, td { color: rgb(1, 2, 3) !important }</style>"
    page.set_content(f"{style}<h2>Notes</h2>{report_of(reported.audit)._repr_html_()}")
    frame = page.frame_locator("iframe")

    frame.get_by_role("button", name="latent").click()

    assert column(frame, 1) == ["0", "1", "2", "10", "100"] and reported.MARKUP in column(frame, 2)
    assert frame.locator("h1").evaluate("title => getComputedStyle(title).color") != "rgb(1, 2, 3)"
    assert page.locator("h2").evaluate("title => getComputedStyle(title).borderTopWidth") == "0px"


def test_folded_parts_are_printed(page, report_of):
    page.goto(report_of(reported.chord).path.as_uri())
    folded = page.locator("#record details pre")
    assert not folded.is_visible()

    page.emulate_media(media="print", color_scheme="dark")

    assert folded.evaluate("part => part.checkVisibility()")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
