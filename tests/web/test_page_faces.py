"""`instant` in Chromium. One server gets small face models from a hub on loopback."""

import re
import shutil
import threading
from itertools import count

import pytest
from browser_actions import assert_fits_phone, click_button
from face_models import FACE_SIDE, MARKER_SIZE, build_detector, build_recognizer, draw_portrait
from hub_server import HubRequestHandler, HubServer
from playwright.sync_api import expect

DETECTOR, RECOGNIZER = "example/detector", "example/recognizer"
RECOGNIZER_BYTES, PAUSE_OFFSET = 12 * 10**6, 11 * 10**6
"""The hub client reports progress in chunks of 10 MiB."""
SEEDS = count()


class PausingHandler(HubRequestHandler):
    """Pauses a large response at `PAUSE_OFFSET` until the server's `resumed` event is set."""

    def setup(self):
        super().setup()
        write = self.wfile.write

        def write_with_pause(content):
            write(content[:PAUSE_OFFSET])
            if len(content) > PAUSE_OFFSET:
                self.server.resumed.wait()
                write(content[PAUSE_OFFSET:])

        self.wfile.write = write_with_pause


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    recognizer = build_recognizer()
    recognizer.doc_string = " " * (RECOGNIZER_BYTES - recognizer.ByteSize())
    with HubServer(tmp_path_factory.mktemp("hub")) as hub:
        hub.RequestHandlerClass, hub.resumed = PausingHandler, threading.Event()
        hub.add_commit(DETECTOR, {"model.onnx": build_detector().SerializeToString()})
        hub.add_commit(RECOGNIZER, {"model.onnx": recognizer.SerializeToString()})
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.resumed.set()
        hub.shutdown()


@pytest.fixture(scope="module")
def server(start_shared_server, hub, tmp_path_factory):
    return start_shared_server(
        tmp_path_factory.mktemp("home"),
        f"--face-detector={DETECTOR}",
        f"--face-model={RECOGNIZER}",
        "--steps=12",
        HF_ENDPOINT=hub.url,
        HF_HUB_CACHE=str(hub.cache_directory),
        HF_HUB_OFFLINE="0",
        HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
        HF_HUB_ETAG_TIMEOUT="60",
        HF_HUB_DOWNLOAD_TIMEOUT="180",
        NO_PROXY="127.0.0.1",
    )


@pytest.fixture(autouse=True)
def open_empty_page(page, server, hub):
    hub.overrides.clear()
    hub.resumed.set()
    assert page.request.post(f"{server.url}clear").ok
    assert page.request.post(f"{server.url}options", data={"preset": "instant"}).ok
    page.goto(server.url)
    expect(page.locator("#limits")).not_to_be_empty()


@pytest.fixture
def write_portrait(tmp_path):
    def write_new_image(name, **options):
        """Each image has its own seed, so that no test reuses the cloak of another."""
        draw_portrait(seed=next(SEEDS), **options).save(tmp_path / name)
        return tmp_path / name

    return write_new_image


def clear_hub_cache(hub):
    for directory in hub.cache_directory.glob("models--*"):
        shutil.rmtree(directory)


def assert_one_download_error(page):
    error = page.get_by_role("alert")
    expect(error).to_have_count(1)
    expect(error).to_contain_text("A model could not be downloaded.")
    expect(error).to_contain_text("Check the internet connection")
    assert not re.search(r"`|--\w|[a-z]Error|Exception", page.locator("main").inner_text())


def test_failed_download_is_reported_once_and_retried(page, hub, write_portrait):
    clear_hub_cache(hub)
    hub.overrides |= {DETECTOR: 403, RECOGNIZER: 403}
    page.locator("#input-files").set_input_files(write_portrait("a.png"))
    assert_one_download_error(page)
    del hub.overrides[DETECTOR]
    click_button(page, "Try again")
    expect(page.locator("#estimate")).to_contain_text("This will take about")

    click_button(page, "Protect photos")
    assert_one_download_error(page)
    assert_fits_phone(page, "download-error")
    hub.overrides.clear()
    click_button(page, "Try again")
    expect(page.locator("#results .headline")).to_contain_text("Your photo is cloaked")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_slow_download_shows_progress_across_reload(page, hub, write_portrait):
    clear_hub_cache(hub)
    hub.resumed.clear()
    page.locator("#input-files").set_input_files(write_portrait("a.png"))
    expect(page.locator("#download-note")).to_contain_text(RECOGNIZER)
    click_button(page, "Protect photos")
    expect(page.locator("#run-task .amount")).to_have_text("10 of 12 MB")
    page.reload()
    expect(page.locator("#run-task .stage")).to_have_text("Downloading a model…")
    expect(page.get_by_role("button", name="Cancel")).to_be_enabled()
    assert_fits_phone(page, "downloading")
    hub.resumed.set()
    expect(page.locator("#results .advice")).to_contain_text("Post these files")


def test_results_explain_missing_face_and_check_uses_reference(page, write_portrait):
    paths = [write_portrait(f"{index}.png") for index in range(5)]
    page.locator("#input-files").set_input_files([*paths, write_portrait("wall.png", markers=())])
    expect(page.locator("#inputs li").last).to_contain_text("No face found")
    expect(page.locator("#declined-note")).to_be_visible()
    click_button(page, "Protect photos")
    expect(page.locator("#outputs .psnr")).to_have_text([re.compile(r"PSNR \d\d\.\d dB")] * 5)
    expect(page.locator("#unprotected")).to_have_text(re.compile("wall.png.*Choose another preset"))
    expect(page.locator("#face-maps img")).to_have_js_property("naturalWidth", 2000)

    page.locator("#reference-files").set_input_files(write_portrait("reference.png"))
    expect(page.locator("#references li")).to_have_count(1)
    click_button(page, "Run the check")
    expect(page.locator("#check .details")).to_contain_text("face recognizer")
    assert_fits_phone(page, "checked")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Open the report").click()
    expect(opened.value.locator("body")).to_contain_text("reference")
    assert_fits_phone(opened.value, "check-report", "table >> nth=0 >> :is(th, td)")


def test_viewer_zooms_to_face_pans_and_pinches(page, write_portrait):
    marker, size = (384, 128), (640, 480)
    path = write_portrait("a.png", markers=[marker], size=size)
    page.locator("#input-files").set_input_files(path)
    click_button(page, "Protect photos")
    viewport = page.locator("#viewport")
    expect(viewport).to_be_visible()
    expect(page.locator("#viewer-status")).to_be_empty()
    viewport.focus()

    def measure_view():
        """Return the scale, and the image pixel at the center of the viewport."""
        outer, inner = viewport.bounding_box(), page.locator("#protected").bounding_box()
        assert page.locator("#original").bounding_box() == inner
        scale = inner["width"] / size[0]
        x = (outer["x"] + outer["width"] / 2 - inner["x"]) / scale
        return scale, x, (outer["y"] + outer["height"] / 2 - inner["y"]) / scale

    scale, x, y = measure_view()
    assert (x, y) == pytest.approx([corner + MARKER_SIZE / 2 for corner in marker], abs=4)
    assert scale * FACE_SIDE > viewport.bounding_box()["height"] / 2
    for key in "ArrowLeft", "ArrowDown", "-":
        page.keyboard.press(key)
    expected_view = scale / 1.5, x - 60 / scale, y + 60 / scale
    assert measure_view() == pytest.approx(expected_view, abs=0.1)

    click_button(page, "Whole photo")
    viewport.scroll_into_view_if_needed()
    box, devtools = viewport.bounding_box(), page.context.new_cdp_session(page)
    assert measure_view()[0] == pytest.approx(box["height"] / size[1], abs=0.01)
    center_x, center_y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    for event_type, offset in ("touchStart", 50), ("touchMove", 75), ("touchMove", 100):
        points = [{"x": center_x + sign * offset, "y": center_y} for sign in (-1, 1)]
        devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    expect(page.locator("#scale")).to_have_text(f"{200 * box['height'] / size[1]:.0f}%")

    pinched_scale, pinched_x, _ = measure_view()
    page.mouse.move(center_x, center_y)
    page.mouse.down()
    page.mouse.move(center_x + 50, center_y, steps=2)
    page.mouse.up()
    assert measure_view()[1] == pytest.approx(pinched_x - 50 / pinched_scale, abs=0.1)
    click_button(page, "Face")
    assert measure_view() == pytest.approx((scale, x, y), abs=0.1)


def test_dropped_directory_reports_duplicate_and_icloud_placeholder(page, write_portrait, tmp_path):
    shutil.copy(write_portrait("a.png"), tmp_path / "copy.png")
    (tmp_path / ".b.jpg.icloud").write_bytes(b"bplist00")
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    devtools = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
    for event_type in "dragEnter", "dragOver", "drop":
        event = {"type": event_type, "x": 500, "y": 200, "data": data}
        devtools.send("Input.dispatchDragEvent", event)
    expect(page.locator("#unprotected li")).to_have_text([re.compile("^b.jpg is in iCloud")])
    expect(page.locator("#duplicates li")).to_have_text([re.compile("is the same file as")])
    expect(page.locator("#inputs li")).to_have_count(1)
    assert_fits_phone(page, "dropped")


def test_double_click_removes_one_image(page, write_portrait):
    paths = [write_portrait(f"{index}.png") for index in range(4)]
    page.locator("#input-files").set_input_files(paths[:3])
    expect(page.locator("#inputs li")).to_have_count(3)
    click_button(page, "Remove 0.png")
    expect(page.locator("#inputs li")).to_have_count(2)
    page.mouse.down(click_count=2)  # the next card's button is now under the pointer
    page.mouse.up(click_count=2)
    page.locator("#input-files").set_input_files(paths[3])  # requests are sent in order
    expect(page.locator("#inputs .name").last).to_have_text("3.png")
    assert page.locator("#inputs .name").all_text_contents() == ["1.png", "2.png", "3.png"]


def test_lost_connection_is_reported_until_it_returns(page):
    page.route("**/state", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("MetaCloak does not respond")
    expect(page.get_by_role("button", name="Try again")).to_be_visible()
    page.unroute("**/state")
    expect(page.get_by_role("alert")).to_have_count(0)
