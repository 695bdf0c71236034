"""The search page's controls."""

import re

import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect

from tests.plugin.browser.actions import drag_mouse, get_url_parameter, submit_text, upload_image
from tests.support.synthetic_images import encode_to_bytes

DISPATCH_FILE_EVENT_SCRIPT = """([eventType, bytes]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([new Uint8Array(bytes)], "photo.jpg"));
    // Firefox omits the files from a synthetic paste event.
    document.dispatchEvent(Object.assign(new Event(eventType), { dataTransfer: transfer, clipboardData: transfer }));
}"""


def test_weight_controls_update_results_and_back_restores_them(page, gallery_url, ids_by_path, assert_results):
    image_id = ids_by_path["green/1.jpg"]
    page.goto(gallery_url)
    page.get_by_alt_text("green/1.jpg").click()
    assert_results(id=image_id)
    slider = page.get_by_label("Colour against structure")
    initial_value = slider.input_value()
    drag_mouse(page, slider, (0.5, 0.5), (0.1, 0.5))
    assert float(get_url_parameter(page, "weights")) < 0.2
    assert_results(id=image_id, weights=get_url_parameter(page, "weights"))
    page.get_by_role("button", name="Same layout").click()
    assert_results(id=image_id, weights="layout=1")
    page.get_by_text("Each channel").click()
    page.locator("[data-channel=texture]").fill("50")
    assert_results(id=image_id, weights="layout=1,texture=1")
    page.reload()
    expect(page.locator("[data-channel=texture] + output")).to_have_text("50%")
    for _ in range(3):
        page.go_back()
    assert_results(id=image_id)
    expect(slider).to_have_value(initial_value)


def test_upload_is_posted_once(page, gallery_url, query_jpeg, assert_results):
    post_urls = []
    page.on("request", lambda request: request.method == "POST" and post_urls.append(request.url))
    page.goto(gallery_url)
    upload_image(page, query_jpeg)
    assert_results(query_jpeg)
    page.get_by_label("Colour against structure").press("End")
    assert_results(query_jpeg, weights=1)
    page.reload()
    assert_results(query_jpeg, weights=1)
    expect(page.get_by_alt_text("Your image", exact=True)).to_have_js_property("naturalWidth", 300)
    assert len(post_urls) == 1
    shared_url = page.url
    page.evaluate("sessionStorage.clear()")
    page.goto(shared_url)
    assert_results(query_jpeg, weights=1)
    expect(page.get_by_alt_text("Your image")).to_be_hidden()
    expect(page.get_by_text("The server keeps no uploads")).to_be_visible()


@pytest.mark.parametrize("event_type", ["drop", "paste"])
def test_drop_and_paste_start_search(page, gallery_url, query_jpeg, assert_results, event_type):
    page.goto(f"{gallery_url}/search?id=1")
    page.evaluate(DISPATCH_FILE_EVENT_SCRIPT, [event_type, list(query_jpeg)])
    assert_results(query_jpeg)


def test_slow_response_does_not_overwrite_newer_results(page, gallery_url, assert_results):
    paused_routes = []
    page.goto(f"{gallery_url}/search?id=1")
    page.route("**/results?*weights=0.1", lambda route: paused_routes.append(route))
    with page.expect_request("**/results?*"):
        page.get_by_label("Colour against structure").fill("0.1")
    page.get_by_label("Colour against structure").fill("0.9")
    expect(page.locator("#cbir-matches")).to_have_attribute("aria-busy", "true")
    paused_routes[0].continue_()
    expect(page.locator("#cbir-matches")).to_have_attribute("aria-busy", "false")
    assert_results(id=1, weights=0.9)


def test_relevance_feedback_by_keyboard(page, gallery_url, assert_results):
    page.set_viewport_size({"width": 1280, "height": 2000})  # The focus follows an image only within the viewport.
    page.goto(f"{gallery_url}/search?id=1")
    like_button = page.locator('.cbir-result[data-id="12"] [data-action=like]')
    like_button.press("Enter")
    assert_results(id=[1, 12])
    expect(like_button).to_be_focused()
    expect(like_button).to_have_attribute("aria-pressed", "true")
    page.locator('.cbir-result[data-id="20"] [data-action=unlike]').press("Enter")
    assert_results(id=[1, 12], unlike_id=20)
    page.get_by_role("list", name="More like").get_by_role("button").click()
    assert_results(id=1, unlike_id=20)


def test_search_options_survive_method_switch(page, gallery_url, assert_results):
    search_options = {"id": [1, 12], "unlike_id": 20, "color": "red", "weights": "texture=1,layout=2"}
    page.goto(f"{gallery_url}/search?id=1,12&unlike_id=20&color=red&weights=texture=1,layout=2")
    page.get_by_text("Method and limits").click()
    for method in "centroid", "clusters":
        page.get_by_label("Method").select_option(method)
        assert_results(id=1, method=method)
    page.get_by_label("Method").select_option("")
    assert_results(**search_options)
    page.get_by_role("button", name="Related images").click()
    assert_results(method="related", **search_options)


def test_score_bars_show_channel_contributions(page, gallery_url, assert_results):
    page.goto(f"{gallery_url}/search?id=1")
    for balance in 0.95, 0.05:
        page.get_by_label("Colour against structure").fill(str(balance))
        assert_results(id=1, weights=balance)
        bars = page.locator(".cbir-bars").nth(3)
        width_fraction = bars.locator(".cbir-channel-color").bounding_box()["width"] / bars.bounding_box()["width"]
        assert width_fraction == pytest.approx(0.88 * balance, abs=0.05)


def test_balance_slider_preserves_named_weights(page, gallery_url, assert_results):
    page.goto(f"{gallery_url}/search?id=1&weights=layout=80,color=20")
    page.get_by_label("Colour against structure").press("ArrowLeft")
    assert_results(id=1, weights="color=19.8,layout=79.2,structure=0.5,texture=0.5")


def test_channel_sliders_agree_with_the_search(page, gallery_url, assert_results):
    page.goto(f"{gallery_url}/search?id=1")
    page.get_by_role("button", name="Same colours").click()
    assert_results(id=1, weights="color=1")
    page.get_by_text("Each channel").click()
    page.locator("[data-channel=color]").fill("0")
    assert_results(id=1, weights=get_url_parameter(page, "weights"))
    sliders = page.locator("[data-channel]")
    values = [int(slider.input_value()) for slider in sliders.all()]
    expect(page.locator("[data-channel] + output")).to_have_text([f"{value}%" for value in values])
    assert (values[0], sum(values)) == (0, pytest.approx(100, abs=1))


def test_minimum_score_is_shown_and_is_reset_by_a_color_search(page, gallery_url, assert_results):
    page.goto(f"{gallery_url}/search?id=1&min_score=0.99&weights=0.2")
    page.get_by_role("button", name="Show them").click()
    assert_results(id=1, weights=0.2)
    page.go_back()
    page.get_by_role("link", name="By colour").click()
    page.get_by_role("group", name="Add a colour").get_by_role("button", name="Red").click()
    assert_results(color="#c62828")


def test_color_and_sketch_buttons_keep_the_words(page, gallery_url):
    page.goto(f"{gallery_url}/search?text=a+car&unlike_text=red")
    for label, tool in ("By colour", "color"), ("By sketch", "sketch"):
        page.get_by_role("link", name=label).click()
        assert [get_url_parameter(page, name) for name in ("tool", "text", "unlike_text")] == [tool, "a car", "red"]


def test_empty_upload_shows_message_without_the_previous_lookup_result(page, gallery_url, query_jpeg):
    page.goto(f"{gallery_url}/search")
    upload_image(page, query_jpeg)
    expect(page.locator(".cbir-lookup-result")).to_be_visible()
    upload_image(page, b"")
    expect(page.get_by_role("alert")).to_have_text("a.jpg was not searched for. The file is empty. Choose another.")
    expect(page.locator(".cbir-lookup-result")).to_have_count(0)


def test_double_click_counts_as_one_vote(page, gallery_url, assert_results):
    page.goto(f"{gallery_url}/search?id=1")
    result = page.locator(".cbir-result").nth(6)
    voted_id = int(result.get_attribute("data-id"))
    result.locator("[data-action=like]").dblclick(delay=120)
    assert_results(id=[1, voted_id])


def test_vote_over_limit_is_rejected(page, gallery_url, assert_results):
    positive_ids = list(range(1, 21))
    page.goto(f"{gallery_url}/search?id={','.join(map(str, positive_ids))}")
    page.locator('.cbir-result[data-id="24"] [data-action=like]').press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Take a vote back")
    assert_results(id=positive_ids)


def test_vote_for_pruned_image_is_removed_from_url(page, gallery_url, assert_results):
    page.goto(f"{gallery_url}/search?id=1,999,3")
    expect(page.locator("[data-warning]")).to_contain_text("no longer stored")
    assert_results(id=[1, 3])
    assert get_url_parameter(page, "id") == "1,3"


def test_vote_in_color_search_can_be_undone(page, gallery_url, assert_results):
    page.goto(f"{gallery_url}/search?color=red")
    like_button = page.locator('.cbir-result[data-id="12"] [data-action=like]')
    like_button.press("Enter")
    assert_results(color="red", id=12)
    expect(page.locator(".cbir-stage")).to_have_count(0)
    like_button.press("Enter")
    assert_results(color="red")


def test_active_filter_is_displayed_and_does_not_affect_lookup(page, archive_url, archive_database):
    page.goto(f"{archive_url}?folder=shapes")
    upload_image(
        page, encode_to_bytes(ImageOps.mirror(Image.open(archive_database.parent / "imgs/web/small.jpg")), "JPEG")
    )
    expect(page.get_by_role("heading", name="You have this.")).to_be_visible()
    expect(page.locator(".cbir-lookup-result")).to_contain_text("camera/large.jpg")
    expect(page.locator(".cbir-filtered")).to_contain_text("shapes")
    page.get_by_role("button", name="Search everything").click()
    expect(page.locator(".cbir-result img").first).to_have_attribute("alt", re.compile("large|small"))


def test_upload_crop_uses_original_pixel_coordinates(page, archive_url, archive_database, assert_results):
    content = (archive_database.parent / "imgs/camera/large.jpg").read_bytes()
    page.goto(archive_url)
    upload_image(page, content)
    assert_results(content, database=archive_database)
    page.reload()
    page.get_by_text("Method and limits").click()
    submit_text(page.get_by_label("Part of the image"), "490,367,1305,1346")
    assert_results(content, crop="490,367,1305,1346", database=archive_database)
    drag_mouse(page, page.locator(".cbir-stage"), (0.5, 0.5), (0.6, 0.6))
    expect(page.get_by_label("Part of the image")).to_have_value(re.compile(r"^16\d\d,"))
    assert_results(content, crop=get_url_parameter(page, "frame"), database=archive_database)
    page.get_by_role("button", name="Use the whole image").click()
    assert_results(content, database=archive_database)


def test_crop_stored_image(page, gallery_url, ids_by_path, assert_results):
    image_id = ids_by_path["red/3.jpg"]
    page.goto(f"{gallery_url}/search?id={image_id}")
    drag_mouse(page, page.locator(".cbir-stage"), (0.5, 0.25), (1.2, 0.75))
    crop = get_url_parameter(page, "crop")
    assert [int(pixels) for pixels in crop.split(",")] == pytest.approx([150, 50, 150, 100], abs=2)
    assert_results(id=image_id, crop=crop)
    expect(page.locator(".cbir-frame")).to_be_visible()
    page.get_by_role("button", name="Use the whole image").click()
    assert_results(id=image_id)


def test_crop_upload_and_undo_with_back(page, gallery_url):
    two_color_image = Image.new("RGB", (1500, 1000), (200, 40, 40))
    two_color_image.paste((30, 60, 190), (1100, 0, 1500, 1000))
    page.goto(f"{gallery_url}/search?weights=color=1")
    upload_image(page, encode_to_bytes(two_color_image))
    top_image = page.locator(".cbir-result img").first
    expect(top_image).to_have_attribute("alt", re.compile("^(red|copy)"))
    expect(page.locator(".cbir-stage")).to_have_attribute("data-width", "1500")
    drag_mouse(page, page.locator(".cbir-stage"), (0.8, 0.1), (0.98, 0.9))
    expect(top_image).to_have_attribute("alt", re.compile("^blue"))
    page.go_back()
    expect(top_image).to_have_attribute("alt", re.compile("^(red|copy)"))


def test_sketch_and_undo_with_back(page, open_page, gallery_url):
    page.goto(gallery_url)
    page.get_by_role("link", name="By sketch").click()
    top_image, swatches = page.locator(".cbir-result img").first, page.get_by_role("group", name="Paint")
    swatches.get_by_role("button", name="Green", exact=True).click()
    page.get_by_role("button", name="Fill").click()
    expect(top_image).to_have_attribute("alt", re.compile("^green"))
    swatches.get_by_role("button", name="Blue", exact=True).click()
    page.get_by_label("Brush").fill("160")
    for height in (0.25, 0.75):
        with page.expect_response("**/results?*"):
            drag_mouse(page, page.locator("canvas"), (0.02, height), (0.98, height))
    expect(top_image).to_have_attribute("alt", re.compile("^blue"))
    page.go_back()
    page.go_back()
    expect(top_image).to_have_attribute("alt", re.compile("^green"))
    page.wait_for_function("document.querySelector('canvas').getContext('2d').getImageData(9, 9, 1, 1).data[1] == 112")
    second_page = open_page()
    second_page.goto(page.url)
    second_page.wait_for_function(
        "document.querySelector('canvas').getContext('2d').getImageData(9, 9, 1, 1).data[1] == 112"
    )


def test_color_rows_set_colors_and_percentages(page, gallery_url, assert_results):
    page.goto(f"{gallery_url}/search?tool=color")
    for name in ("Red", "Black"):
        page.get_by_role("group", name="Add a colour").get_by_role("button", name=name).click()
    page.get_by_label("Its share of the image").first.fill("60")
    assert_results(color="#c62828:60,#101010")
    page.get_by_label("Remove this colour").last.click()
    assert_results(color="#c62828:60")
    page.get_by_text("Method and limits").click()
    expect(page.get_by_label("Min. score")).to_be_visible()
    expect(page.locator("option[value=centroid]")).to_have_js_property("disabled", True)
    expect(page.get_by_label("Part of the image")).to_be_hidden()


@pytest.mark.parametrize(
    ("color_text", "expected_hex"),
    [("255,165,100", "#ffa564"), ("rgb(255,165,100)", "#ffa564"), ("light blue", "#add8e6"), ("red 60", "#ff0000")],
)
def test_typed_color_formats_are_parsed(page, gallery_url, assert_results, color_text, expected_hex):
    page.goto(f"{gallery_url}/search?tool=color")
    submit_text(page.get_by_label("Or type them"), color_text)
    assert_results(color=color_text)
    expect(page.get_by_label("Colour", exact=True)).to_have_value(expected_hex)
    page.get_by_label("Its share of the image").fill("30")
    assert_results(color=f"{color_text.removesuffix(' 60')}:30")


def test_errors_are_displayed_and_cleared(page, gallery_url, assert_results):
    page.goto(f"{gallery_url}/search?id=1")
    upload_image(page, b"not an image")
    expect(page.get_by_role("alert")).to_contain_text("The image")
    page.get_by_text("Filter", exact=True).click()
    submit_text(page.get_by_label("SQL filter"), "absent > 1")
    expect(page.get_by_role("alert")).to_contain_text("no such column")
    page.context.set_offline(True)
    submit_text(page.get_by_label("SQL filter"), "id > 9")
    expect(page.locator("#cbir-notice")).to_contain_text("did not answer")
    page.context.set_offline(False)
    page.get_by_role("button", name="Same shapes").click()
    assert_results(id=1, weights=0, where="id > 9")
    expect(page.get_by_role("alert")).to_have_count(0)
