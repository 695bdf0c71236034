"""Fixtures for a headless browser against `sqlcbir serve`. SQLCBIR_BROWSER may name another Chromium, or Firefox."""

import os
import shutil
import sqlite3
from contextlib import ExitStack, closing

import pytest

import sqlcbir
from benchmarks.server import run_server
from tests.support.synthetic_images import make_shapes_image, make_textured_image

BROWSER_PATH = os.environ.get("SQLCBIR_BROWSER") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
playwright = pytest.importorskip("playwright.sync_api", reason="the browser tests need playwright")
expect = playwright.expect
REDUCED_MOTION_OPTIONS = {"reduced_motion": "reduce"}
# Playwright cannot emulate these media features in an unpatched Firefox.
NO_EMULATION_OPTIONS = dict.fromkeys(("color_scheme", "reduced_motion", "forced_colors", "contrast"), "null")


@pytest.fixture(scope="session")
def archive_database(tmp_path_factory):
    """The path of a database whose files exist: 130 small images, and a large photo with a downscaled copy."""
    root_directory = tmp_path_factory.mktemp("archive")
    for directory in "shapes", "camera", "web":
        (root_directory / "imgs" / directory).mkdir(parents=True)
    for seed in range(130):
        make_shapes_image(seed, (90, 160) if seed % 2 else (160, 120)).save(root_directory / f"imgs/shapes/{seed}.jpg")
    large_image = make_textured_image(1, (3264, 2448))
    large_image.save(root_directory / "imgs/camera/large.jpg", quality=90)
    large_image.reduce(4).save(root_directory / "imgs/web/small.jpg", quality=90)
    with closing(sqlite3.connect(root_directory / "archive.db")) as connection:
        sqlcbir.Collection(connection).ingest(root_directory / "imgs")
    return root_directory / "archive.db"


@pytest.fixture(scope="session")
def gallery_url(database_template, archive_database):
    if not BROWSER_PATH:
        pytest.skip("no Chromium on PATH, and SQLCBIR_BROWSER is not set")
    with run_server(database_template, archive_database) as url:
        yield url


@pytest.fixture(scope="session")
def archive_url(gallery_url):
    return gallery_url.removesuffix("photos") + "archive"


@pytest.fixture(scope="module")
def browser(gallery_url):
    expect.set_options(timeout=20_000)
    with playwright.sync_playwright() as driver:
        if "firefox" in BROWSER_PATH:
            preferences = {"ui.prefersReducedMotion": 1}
            yield driver.firefox.launch(
                channel="moz-firefox", executable_path=BROWSER_PATH, firefox_user_prefs=preferences
            )
        else:
            yield driver.chromium.launch(executable_path=BROWSER_PATH)


@pytest.fixture
def open_page(browser, gallery_url):
    errors = []

    def open_page(**options):
        context = stack.enter_context(
            browser.new_context(
                **options | (NO_EMULATION_OPTIONS if "firefox" in BROWSER_PATH else REDUCED_MOTION_OPTIONS)
            )
        )
        # Datasette 0.65 requires a CSRF token on a POST that has any cookie.
        context.add_cookies([{"name": "theme", "value": "light", "url": gallery_url}])
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog.message) or dialog.dismiss())
        return page

    with ExitStack() as stack:
        yield open_page
    assert not errors


@pytest.fixture
def page(open_page):
    return open_page()


@pytest.fixture
def phone(open_page):
    if "firefox" in BROWSER_PATH:
        pytest.skip("Playwright cannot give Firefox a touch screen")
    return open_page(viewport={"width": 360, "height": 740}, has_touch=True, is_mobile=True)


@pytest.fixture
def assert_results(page, database_template):
    """A function that waits until `page` shows the results of `Collection.search` for the same arguments."""

    def assert_results(*query, k=40, database=database_template, **options):
        with closing(sqlite3.connect(database)) as connection:
            matches = sqlcbir.Collection(connection).search(*query, k=k, **options)
        expect(page.locator(".cbir-result b")).to_have_text([f"{match.score:.3f}" for match in matches])
        page.wait_for_load_state()  # Server-rendered results appear before the scripts have loaded.
        displayed_ids = page.locator(".cbir-result").evaluate_all(
            "results => results.map(result => +result.dataset.id)"
        )
        assert displayed_ids == [match.id for match in matches]

    return assert_results
