"""End-to-end workflows with a mouse, with the keyboard only, and on a phone."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.plugin.browser.actions import (
    drag_touch,
    get_url_parameter,
    press_tab_until_focused,
    upload_image,
    wait_for_results,
)
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

PAGE_PATHS = [
    "",
    "families",
    "duplicates",
    "duplicates?compare=1",
    "trash",
    "image/1",
    "search?id=1,2&color=red",
    "search?tool=sketch",
]


def is_in_viewport(element):
    return element.evaluate(
        "element => (box => box.top < innerHeight && box.bottom > 0)(element.getBoundingClientRect())"
    )


def test_result_opens_large_view_with_zoom_download_and_navigation(page, archive_url, archive_database):
    page.goto(f"{archive_url}/search?id=1")
    names = page.locator(".cbir-result .cbir-name a").all_inner_texts()
    page.locator(".cbir-result").first.get_by_title("View it large").click()
    view = page.locator(".cbir-zoom")
    expect(view.locator("img")).to_have_js_property("naturalWidth", 3264)
    expect(page.locator(".cbir-full-path")).to_contain_text(str(archive_database.parent / "imgs/camera/large.jpg"))
    page.wait_for_load_state()
    view.click()
    expect(view.locator("img")).to_have_js_property("clientWidth", 3264)
    download_url = page.get_by_role("link", name="Download").evaluate("link => link.href")
    assert page.request.get(download_url).body() == (archive_database.parent / "imgs/camera/large.jpg").read_bytes()
    page.keyboard.press("Escape")
    for name in names[1:3]:
        page.wait_for_load_state()
        page.keyboard.press("ArrowRight")
        expect(page.locator(".cbir-photo h2")).to_have_text(name)


def test_compare_and_export_by_keyboard(page, archive_url, archive_database):
    page.goto(f"{archive_url}/duplicates")
    expect(page.locator(".cbir-groups")).to_be_visible()
    press_tab_until_focused(page, page.get_by_role("link", name="side by side"))
    page.keyboard.press("Enter")
    views = page.locator(".cbir-zoom")
    expect(views.locator("img").first).to_have_js_property("naturalWidth", 3264)
    page.wait_for_load_state()
    press_tab_until_focused(page, views.first)
    page.keyboard.press("Enter")
    expect(views.last).not_to_have_js_property("scrollTop", 0)
    # A key scrolls only once a frame with the zoomed view has been rendered.
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    page.keyboard.press("Home")
    expect(views.last).to_have_js_property("scrollTop", 0)
    assert views.last.evaluate("view => view.scrollLeft") == pytest.approx(
        views.first.evaluate("view => view.scrollLeft"), abs=2
    )
    export_url = page.get_by_role("link", name="Export the paths").evaluate("link => link.href")
    assert page.request.get(export_url).text() == f"{archive_database.parent / 'imgs/web/small.jpg'}\n"


def test_focus_and_scroll_position_are_preserved(page, archive_url):
    page.goto(archive_url)
    press_tab_until_focused(page, page.locator("[rel=next]").first, max_presses=35)
    page.goto(f"{archive_url}/search?id=5")
    results, focused = page.locator(".cbir-result"), page.locator(":focus")
    page.get_by_role("link", name="Show more").press("Enter")
    expect(results.nth(40).locator("a").first).to_be_focused()
    for action in "like", "unlike":
        results.nth(50).locator(f"[data-action={action}]").press("Enter")
        wait_for_results(page)
        expect(results.nth(50).locator(f"[data-action={action}]")).to_be_focused()
        assert is_in_viewport(focused)
    for action in "choose", "about":
        link = results.nth(60).locator(f"[data-action={action}]")
        link.focus()
        scroll_top = page.evaluate("scrollY")
        link.press("Enter")
        expect(results).not_to_have_count(80)
        page.go_back()
        expect(link).to_be_focused()
        assert page.evaluate("scrollY") == pytest.approx(scroll_top, abs=2)


def test_sketch_by_keyboard(page, gallery_url):
    page.goto(f"{gallery_url}/search?tool=sketch")
    press_tab_until_focused(page, page.locator("canvas"))
    for key in "ArrowLeft", "Space":
        page.keyboard.press(key)
    expect(page.locator(".cbir-result img").first).to_have_attribute("alt", re.compile("^blue"))


def test_folder_autocomplete_preserves_date_filter(page, gallery_url):
    page.goto(f"{gallery_url}?taken_from=2026")
    page.get_by_label("Directory", exact=True).fill("dee")
    expect(page.locator("datalist option")).to_have_text(["blue/deep"])
    page.get_by_label("Directory", exact=True).fill("Blue/Deep")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator(".cbir-tile")).to_have_count(2)


def test_touch_drag_scrolls_unless_cropping_is_enabled(phone, archive_url):
    phone.goto(f"{archive_url}/search?id=1")
    phone.get_by_role("button", name="Choose a part").tap()
    drag_touch(phone, phone.locator(".cbir-stage"), (0.2, 0.2), (0.8, 0.8))
    phone.get_by_role("button", name="Use the whole image").tap()
    expect(phone.get_by_role("button", name="Use the whole image")).to_have_count(0)
    wait_for_results(phone)
    drag_touch(phone, phone.locator(".cbir-stage"), (0.3, 0.9), (0.5, 0.1))
    phone.wait_for_function("scrollY > 0")
    assert get_url_parameter(phone, "crop") is None


def test_portrait_upload_is_enlarged_for_each_crop(phone, archive_url):
    phone.goto(f"{archive_url}/search")
    upload_image(phone, encode_to_bytes(make_shapes_image(1, (390, 844))))
    stage, frames = phone.locator(".cbir-stage"), [None]
    for end in 0.8, 0.5:
        phone.get_by_role("button", name="Choose a part").tap()
        assert stage.bounding_box()["height"] > 500
        expect(stage).to_be_in_viewport(ratio=0.99)
        with phone.expect_response("**/results?*"):
            drag_touch(phone, stage, (0.2, 0.2), (end, end))
        wait_for_results(phone)
        frames.append(get_url_parameter(phone, "frame"))
    assert len(set(frames)) == 3


def test_portrait_tiles_show_whole_names(phone, archive_url):
    is_name_clipped_script = """link => {
        link.textContent = "PXL_20240615_120000123.jpg";
        return link.scrollWidth > link.clientWidth || link.scrollHeight > link.clientHeight;
    }"""
    for path, selector in ("?name=11", ".cbir-name a"), ("/search?id=3&name=11", ".cbir-result [data-action=about]"):
        phone.goto(archive_url + path)
        assert set(phone.locator(selector).evaluate_all(f"links => links.map({is_name_clipped_script})")) == {False}


def test_gallery_tab_returns_to_the_chosen_image(page, archive_url):
    page.goto(f"{archive_url}?folder=shapes&page=2")
    page.get_by_alt_text("shapes/125.jpg").click()
    page.wait_for_load_state()
    page.get_by_role("link", name="Gallery").click()
    expect(page.get_by_alt_text("shapes/125.jpg")).to_be_in_viewport()
    expect(page.locator(".cbir-tile")).to_have_count(10)


def test_phone_layout_shows_names_and_no_controls_overlap_images(phone, archive_url):
    phone.goto(archive_url)
    expect(phone.get_by_role("link", name="About large.jpg")).to_be_visible()
    phone.goto(f"{archive_url}/search?id=3&any_orientation=1")
    gaps_script = """result => [...result.querySelectorAll("button, .cbir-badge")].map(
        element => element.getBoundingClientRect().top - result.querySelector("img").getBoundingClientRect().bottom)"""
    gaps = [gap for result in phone.locator(".cbir-result").all()[:10] for gap in result.evaluate(gaps_script)]
    assert len(gaps) > 18
    assert min(gaps) >= 0


def test_pages_fit_phone_width_and_make_no_third_party_requests(phone, archive_url):
    hosts = set()
    phone.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
    for path in PAGE_PATHS:
        phone.goto(f"{archive_url}/{path}")
        expect(phone.locator("#cbir-progress")).to_have_count(0)
        assert phone.evaluate("document.documentElement.scrollWidth") <= 360, path
    assert hosts - {""} == {urlsplit(archive_url).netloc}


@pytest.mark.skipif("SQLCBIR_AXE" not in os.environ, reason="set SQLCBIR_AXE to axe-core's axe.min.js")
@pytest.mark.parametrize("page_fixture", ["page", "phone"])
def test_axe_reports_no_accessibility_violations(request, archive_url, archive_database, page_fixture):
    page, failures = request.getfixturevalue(page_fixture), []
    for path in [*PAGE_PATHS, "?taken_from=x", "upload"]:
        page.goto(f"{archive_url}/{path.removesuffix('upload')}")
        if path == "upload":
            upload_image(page, (archive_database.parent / "imgs/web/small.jpg").read_bytes())
            expect(page.locator(".cbir-lookup-result")).to_be_visible()
        expect(page.locator("#cbir-progress")).to_have_count(0)
        page.add_script_tag(content=Path(os.environ["SQLCBIR_AXE"]).read_text())
        page.evaluate("document.querySelectorAll('#cbir details').forEach(element => element.open = true)")
        violations = page.evaluate("axe.run('#cbir')")["violations"]
        failures += [
            (path, violation["id"], violation["nodes"][0]["html"][:120], violation["nodes"][0]["failureSummary"])
            for violation in violations
        ]
    assert failures == []
