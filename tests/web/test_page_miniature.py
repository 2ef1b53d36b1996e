"""One visit to the real command in Chromium, offline, from dropped images to Quit."""

import io
import re
import zipfile

from browser_actions import assert_fits_phone, click_button, download_link, drop_files
from PIL import Image, ImageChops
from playwright.sync_api import expect

from metacloak import mini

SAMPLE_PATHS = sorted((mini.SAMPLES / "subject-1").iterdir())
MARKUP_NAME = "<img src=x onerror=alert(1)> é&.png"
FAST_FLAGS = [
    "--set=upload.zoom=false",
    "--set=steps_per_round=70",
    "--set=pool_steps=1",
    "--set=training.class_images=0",
    *(f"--audit-set={name}=2" for name in ("steps", "pictures", "sampling_steps")),
]


def test_page_protects_checks_and_audits(start_server, page, tmp_path):
    server, request_urls, console_messages = start_server(*FAST_FLAGS), [], []
    page.context.on("request", lambda request: request_urls.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(server.url)

    add_images(page, server)
    choose_preset(page)
    start_reload_and_cancel(page, server)
    protect_images(page, server)
    assert server.output_directory == tmp_path / "Pictures" / "MetaCloak"
    verify_downloads(page, server)
    verify_divider(page, server)
    run_check(page)
    add_reference(page)
    run_audit(page)
    add_image_after_audit(page, server)
    outputs = server.read_outputs()

    click_button(page, "Remove everything")
    expect(page.locator("#results")).to_be_hidden()
    assert not server.list_private_files("*.*")
    assert not console_messages
    assert all(url.startswith((server.url, "data:")) for url in request_urls)
    click_button(page, "Quit")
    expect(page.locator("#quit-message")).to_be_visible()
    expect(page.locator("#quit-message")).to_contain_text(str(server.output_directory))
    terminal_output = server.process.communicate()[0]
    assert "Traceback" not in terminal_output and "leaked" not in terminal_output
    assert server.process.returncode == 0 and not server.list_private_files()
    assert server.read_outputs() == outputs


def add_images(page, server):
    expect(page.locator("#limits")).to_contain_text("100 MB each")
    first, _, third, _ = (path.read_bytes() for path in SAMPLE_PATHS)
    drop_files(page, {"<b>clip.mov": b"\0", MARKUP_NAME: third, "cut.png": first[:900]})
    large_path = server.temp_directory / "large.jpg"
    with large_path.open("wb") as file:
        file.truncate(10**8 + 1)
    with page.expect_file_chooser() as chooser:
        click_button(page, "Choose photos")
    chooser.value.set_files([large_path, *SAMPLE_PATHS[:2], SAMPLE_PATHS[3]])
    expect(page.locator("#unprotected li")).to_have_text(
        [
            "<b>clip.mov is a video, which cannot be protected.",
            re.compile("^cut.png cannot be read: it is damaged or truncated"),
            "large.jpg is over the limit of 100 MB.",
        ]
    )
    click_button(page, "Remove 4.png")
    expect(page.locator("#inputs .name")).to_have_text(["1.png", "2.png", MARKUP_NAME])


def choose_preset(page):
    expect(page.locator("#preselection")).to_contain_text("Standard is preselected")
    expect(page.get_by_label("Instant")).to_be_disabled()
    for field in page.locator("#options :is(input, select)").all():
        expect(field).to_have_accessible_description(re.compile(r"\w+ \w+.*\."))
    expect(page.get_by_label("File type")).to_have_accessible_description(re.compile("^Post PNG"))
    page.get_by_label("Standard").click()
    expect(page.locator("#preselection")).to_be_empty()


def start_reload_and_cancel(page, server):
    page.get_by_label("Strong", exact=True).check()
    click_button(page, "Protect photos")
    expect(page.locator("#run-task .amount")).to_contain_text("left")
    page.reload()
    expect(page.locator("#run-task .amount")).to_have_text(re.compile(r"\d+%, about .+ left"))
    expect(page.get_by_label("Strong", exact=True)).to_be_checked()
    expect(page.get_by_label("Strong", exact=True)).to_be_hidden()
    assert_fits_phone(page, "running")
    click_button(page, "Cancel")
    expect(page.locator("#run-task .cancelled")).to_contain_text("are not protected yet")
    assert not server.read_outputs()


def protect_images(page, server):
    page.get_by_label("Quick").check()
    page.get_by_label("File type").select_option("jpeg")
    expect(page.locator("#estimate")).to_contain_text("This will take about")
    expect(page.locator("#estimate-warnings")).to_contain_text("protects against nothing real")
    assert_fits_phone(page, "ready")
    click_button(page, "Protect photos")
    expect(page.locator("#results .headline")).to_contain_text("3 photos are cloaked")
    page.reload()
    expect(page.locator("#results .advice")).to_contain_text("Do not rely on these files")
    expect(page.locator("#unprotected li")).to_have_count(3)
    expect(page.locator("#result-directories")).to_contain_text(str(server.output_directory))


def verify_downloads(page, server):
    outputs = server.read_outputs()
    sanitized_name = "_img src=x onerror=alert(1)_ é&.jpg"
    assert outputs.keys() == {"1.jpg", "2.jpg", sanitized_name}
    assert download_link(page, page, "Download _img") == (sanitized_name, outputs[sanitized_name])
    archive = zipfile.ZipFile(io.BytesIO(download_link(page, page, "Download all")[1]))
    assert {name: archive.read(name) for name in archive.namelist()} == outputs


def verify_divider(page, server):
    """Compare one row of a screenshot with the original and with the protected image."""
    click_button(page, "Compare 2.jpg")
    paths = SAMPLE_PATHS[1], *server.output_directory.glob("*/2.jpg")
    original, protected = (Image.open(path).convert("RGB") for path in paths)
    expect(page.locator("#viewer-status")).to_be_empty()
    page.locator("#viewport").scroll_into_view_if_needed()
    image_box, viewport_box = (page.locator(s).bounding_box() for s in ("#protected", "#viewport"))

    def is_displayed(image, first_column, last_column):
        screenshot = Image.open(io.BytesIO(page.screenshot(clip=image_box))).convert("RGB")
        pixels = screenshot.resize(image.size, Image.Resampling.NEAREST)
        difference = ImageChops.difference(pixels, image)
        return difference.crop((first_column, 20, last_column, 21)).getbbox() is None

    assert is_displayed(original, 0, 30) and is_displayed(protected, 34, 64)
    assert not is_displayed(original, 34, 64)
    x, y, width, height = (viewport_box[key] for key in ("x", "y", "width", "height"))
    page.mouse.move(x + 0.5 * width, y + 0.75 * height)
    page.mouse.down()
    page.mouse.move(x + 0.95 * width, y + 0.75 * height, steps=2)
    page.mouse.up()
    assert is_displayed(original, 0, 64)


def run_check(page):
    assert page.locator("#check").bounding_box()["y"] < page.locator("#audit").bounding_box()["y"]
    click_button(page, "Run the check")
    expect(page.locator("#check .headline")).to_contain_text("cloak")
    expect(page.locator("#check .details")).to_contain_text("3 of the 3 photos")
    expect(page.locator("#check .advice")).to_contain_text("Do not rely on these files")
    name, content = download_link(page, page.locator("#check"), "Download the report")
    assert name == "private-check-report.html" and b"2.jpg" in content


def add_reference(page):
    files = {"other.png": SAMPLE_PATHS[3].read_bytes(), "same.png": SAMPLE_PATHS[0].read_bytes()}
    drop_files(page, files, "#reference-section")
    expect(page.locator("#references .name")).to_have_text(["other.png"])
    expect(page.locator("#reference-notices")).to_contain_text("same.png is one of the photos")
    expect(page.locator("#check .scope")).to_be_visible()


def run_audit(page):
    expect(page.get_by_role("button", name="Start the audit")).to_be_hidden()
    click_button(page, "See how long it takes")
    expect(page.locator("#audit-estimate")).to_have_text(re.compile(r"will take about \d+ (s|min)"))
    assert_fits_phone(page, "audit-estimate")
    click_button(page, "Start the audit")
    expect(page.locator("#audit .headline")).to_contain_text("toy model")
    headline = page.locator("#audit .headline").text_content()
    expect(page.locator("#results .headline")).to_have_text(headline)
    expect(page.locator("#audit")).not_to_contain_text("Add reference photos")
    assert not re.search(r"`|--\w|PFLOP|tensors", page.locator("main").inner_text())
    assert_fits_phone(page, "audited")

    with page.context.expect_page() as opened:
        page.locator("#audit").get_by_role("link", name="Open the report").click()
    with opened.value as report:
        expect(report.locator("body")).to_contain_text(headline)
        assert report.locator("img").first.evaluate("image => image.decode().then(() => true)")
        assert_fits_phone(report, "audit-report", "table >> nth=0 >> :is(th, td)")
    name, content = download_link(page, page.locator("#audit"), "Download the report")
    assert name == "private-audit-report.html" and b"Unavailable" not in content


def add_image_after_audit(page, server):
    earlier_outputs = server.read_outputs()
    headline = page.locator("#audit .headline").text_content()
    expect(page.locator("#audit .scope")).to_be_hidden()
    click_button(page, "Remove other.png")
    drop_files(page, {"cut.png": SAMPLE_PATHS[3].read_bytes()})
    expect(page.locator("#inputs .name")).to_have_text(["cut.png"])
    expect(page.locator("#outputs li")).to_have_count(3)
    expect(page.locator("#unprotected")).not_to_contain_text("cut.png")
    click_button(page, "Protect photos")
    expect(page.locator("#results .headline")).to_contain_text("4 photos are cloaked")
    assert earlier_outputs.items() < server.read_outputs().items()
    expect(page.locator("#audit .scope")).to_contain_text("covers the 3 earlier photos")
    expect(page.locator("#audit .headline")).to_have_text(headline)
    expect(page.get_by_role("button", name="See how long it takes")).to_be_enabled()
    assert page.request.get(f"{server.url}audit/report").ok
