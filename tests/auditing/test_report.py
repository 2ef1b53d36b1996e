import base64
import io
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import metacloak
from metacloak import VICTIMS, mini
from metacloak.auditing.records import ConfidenceInterval
from metacloak.auditing.report import crop_cloak
from metacloak.auditing.summary import summarize_audit
from metacloak.imaging.reader import InputImage
from metacloak.mini.portraits import subject

CLEAN = mini.SAMPLES / "subject-2"
MARKUP_NAME, MARKUP_CLASS = '<img src=x onerror="f()">{{ 7*7 }}', "<script>young</script> person"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def audit(output_directory):
    clean = shutil.copytree(CLEAN, output_directory / "clean")
    (clean / "1.png").rename(clean / f"{MARKUP_NAME}.png")
    options = {"model": "mini", "device": "cpu", "seeds": 2, "class_name": MARKUP_CLASS}
    settings = {"steps": 1, "pictures": 2, "sampling_steps": 1}
    return metacloak.audit(clean, clean, output_directory, settings=settings, **options)


def make_full_size_audit(audit, verdict, *, identity="kept", rates=(0.1, 0.1), **fields):
    """Return `audit` as if it had run in full on sd15, with `verdict` for each purifier."""
    trials = []
    for trial, rate in zip(audit.trials, rates, strict=True):
        interval = ConfidenceInterval(mean=rate, low=rate, high=rate)
        changes = {"verdict": verdict, "identity": identity, "recognised_protected": interval}
        trials.append(
            trial.model_copy(update={"finding": trial.finding.model_copy(update=changes)})
        )
    defaults = {"miniature": False, "recipe": VICTIMS["lora"], "identity_judge": "vgg-cosine"}
    defaults |= {"class_name": "person", "verdict": verdict, "trials": trials}
    return audit.model_copy(update=defaults | fields)


def test_report_opens_with_headline_and_is_self_contained(audit, output_directory):
    html = (output_directory / "report.html").read_text()
    page = ParsedPage(html.partition("<body>")[2])
    assert page.text.strip().startswith(summarize_audit(audit).headline)
    for text in MARKUP_NAME, MARKUP_CLASS, "Do not share", "training photos", "model: sd15":
        assert text in page.text
    assert "toy model" in page.text
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    urls = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    images = [Image.open(io.BytesIO(base64.b64decode(url.split("base64,")[1]))) for url in urls]
    assert Image.open(CLEAN / "2.png").tobytes() in [image.tobytes() for image in images]


def test_report_zooms_without_scripts_and_fits_phone(audit, output_directory):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.set_content((output_directory / "report.html").read_text())
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        cloak = page.locator(".cloak").first
        image = cloak.get_by_alt_text("The protected photo")
        assert image.bounding_box()["width"] == 64
        cloak.get_by_label("400%").check()
        assert image.bounding_box()["width"] == 256
        cloak.get_by_label("Cloak only").check()
        assert cloak.get_by_alt_text("The difference").is_visible() and not image.is_visible()


def test_notebook_display_has_summary_and_escapes_markup(audit):
    page = ParsedPage(audit._repr_html_())
    assert page.text.strip().startswith(summarize_audit(audit).headline)
    assert "script" not in {tag for tag, _ in page.tags} and MARKUP_CLASS in page.text


def test_cloak_crop_has_face_at_full_resolution():
    canvas = Image.new("RGB", (1500, 600), "gray")
    canvas.paste(subject(1, 1, 400)[0], (1050, 100))
    brighter = canvas.point(lambda value: value + 2)
    crops = crop_cloak(InputImage(canvas, "a"), InputImage(brighter, "b"), has_face=True)
    assert (crops.region, crops.clean.size) == ("the face", (448, 448))
    assert np.asarray(crops.clean).std() > 20
    assert np.median(crops.difference) == 128 + 2 * 8


def test_headline_gives_attackers_best_case(audit):
    summary = summarize_audit(make_full_size_audit(audit, "weakened", rates=(0.31, 0.67)))
    assert "67%" in summary.headline and "31%" not in summary.headline


@pytest.mark.parametrize(
    ("verdict", "changes", "next_step", "hint"),
    [
        ("protected", {}, "post", None),
        ("protected", {"miniature": True}, "hold_back", "model="),
        ("protected", {"identity_judge": "dino"}, "hold_back", "judge"),
        (
            "protected",
            {"recipe": VICTIMS["lora"].apply_overrides({"steps": 50})},
            "hold_back",
            "steps",
        ),
        ("weakened", {}, "strengthen", "visibility="),
        ("not protected", {"protected_photos": 2}, "hold_back", "share=1"),
        ("inconclusive", {"rates": (0.1, 0.75)}, "strengthen", "visibility="),
        ("inconclusive", {}, "hold_back", "seeds=4"),
        ("inconclusive", {"identity": "not learned"}, "hold_back", "steps=1000"),
    ],
)
def test_summary_advises_posting_only_after_full_audit(audit, verdict, changes, next_step, hint):
    summary = summarize_audit(make_full_size_audit(audit, verdict, **changes))
    assert summary.next_step == next_step
    assert hint in summary.hint if hint else summary.hint is None
    assert "`" not in summary.headline + summary.advice + summary.scope


def test_summary_does_not_suggest_strengthening_strongest_cloak(audit):
    photos = [image.model_copy(update={"psnr": 30.0}) for image in audit.photos]
    summary = summarize_audit(make_full_size_audit(audit, "not protected", photos=photos))
    assert (summary.next_step, summary.hint) == ("hold_back", None)
