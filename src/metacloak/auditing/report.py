"""Write an audit as `results.json` and `report.html`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageChops

from metacloak.auditing.page import PAGE_MARK, check_replaceable, write_page
from metacloak.auditing.pairing import PairedImages
from metacloak.auditing.records import AuditRecord, GroupResult
from metacloak.auditing.summary import summarize_audit
from metacloak.config.subject_class import is_person
from metacloak.errors import ModelError
from metacloak.files import atomic_write
from metacloak.imaging.grids import split_image_grid
from metacloak.imaging.reader import InputImage
from metacloak.imaging.writer import FORMATS
from metacloak.purifiers.specs import PURIFIERS

REPORT_FILENAME, RESULTS_FILENAME = "report.html", "results.json"
STAGE_DIRECTORY_NAME = "stages-1"
"""The directory of finished stages. The number is its format version."""
_MAX_CLOAK_COUNT, _SAMPLES_PER_ROW = 8, 4
_CROP_SIDE, _DIFFERENCE_GAIN = 448, 8


class CloakCrops(NamedTuple):
    """One region of an image, at its full resolution."""

    clean: Image.Image
    protected: Image.Image
    difference: Image.Image
    region: str
    """What the crop shows, for its caption."""


def check_report_replaceable(output_directory: Path) -> None:
    """Raise `InputError` if the report would replace an unrelated file in `output_directory`."""
    marks = {REPORT_FILENAME: PAGE_MARK, RESULTS_FILENAME: b'"verdict"'}
    check_replaceable(output_directory, marks, "an audit")


def remove_report(output_directory: Path) -> None:
    """Delete the report in `output_directory`, so that an interrupted audit leaves no verdict."""
    for name in RESULTS_FILENAME, REPORT_FILENAME:
        (output_directory / name).unlink(missing_ok=True)


def write_report(audit: AuditRecord, images: PairedImages, output_directory: Path) -> None:
    """Write both files for `audit` of `images` to `output_directory`, which holds its stages."""
    with atomic_write(output_directory / RESULTS_FILENAME, private=True) as file:
        file.write(audit.to_json().encode())
    pairs = list(zip(images.clean, images.protected, strict=True))[:_MAX_CLOAK_COUNT]
    write_page(
        output_directory / REPORT_FILENAME,
        "auditing/report.jinja",
        audit=audit,
        summary=summarize_audit(audit),
        purifiers=PURIFIERS,
        difference_gain=_DIFFERENCE_GAIN,
        cloaks=[crop_cloak(*pair, has_face=is_person(audit.class_name)) for pair in pairs],
        select_samples=partial(_select_samples, audit, output_directory),
    )


def crop_cloak(clean: InputImage, protected: InputImage, has_face: bool) -> CloakCrops:
    """Crop `clean` and `protected` around the largest face if `has_face`, or else the center."""
    original, copy = (
        image.prepare_for_output(None, FORMATS["jpeg"]).load_pixels().convert("RGB")
        for image in (clean, protected)
    )
    region = "the whole photo"
    if max(original.size) > _CROP_SIDE:
        face_center = _find_face_center(original) if has_face else None
        region = "the face" if face_center else "the center"
        center_x, center_y = face_center or (original.width / 2, original.height / 2)
        width, height = min(original.width, _CROP_SIDE), min(original.height, _CROP_SIDE)
        left = min(max(round(center_x - width / 2), 0), original.width - width)
        top = min(max(round(center_y - height / 2), 0), original.height - height)
        box = left, top, left + width, top + height
        original, copy = original.crop(box), copy.crop(box)
    difference = ImageChops.subtract(copy, original, scale=1 / _DIFFERENCE_GAIN, offset=128)
    return CloakCrops(original, copy, difference, region)


def _find_face_center(image: Image.Image) -> tuple[float, float] | None:
    from metacloak.faces.detection import load_face_detector  # imports OpenCV

    try:
        faces = load_face_detector("haar")(image)  # the detector that needs no download
    except ModelError:
        return None  # the caption then says that the crop shows the center
    largest = max(faces, key=lambda face: face.side, default=None)
    return (largest.x, largest.y) if largest else None


def _select_samples(
    audit: AuditRecord, output_directory: Path, group: GroupResult
) -> dict[str, Sequence[Image.Image]]:
    """Return, by caption, the samples with the highest identity scores and evenly ranked ones."""
    scored: list[tuple[float, Image.Image]] = []
    for run in group.runs:
        with Image.open(output_directory / run.sheet) as grid:
            samples = split_image_grid(grid, audit.resolution)
        scored += zip(run.scores[audit.identity_judge], samples, strict=True)
    ranked = [sample for _, sample in sorted(scored, key=lambda pair: -pair[0])]
    bin_size = len(ranked) / _SAMPLES_PER_ROW
    typical = [ranked[int((index + 0.5) * bin_size)] for index in range(_SAMPLES_PER_ROW)]
    return {"Most like the subject": ranked[:_SAMPLES_PER_ROW], "Typical": typical}
