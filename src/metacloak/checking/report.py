"""Write a check as `check.json`, and as one page that needs no other file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from PIL import Image

from metacloak.auditing.page import PAGE_MARK, check_replaceable, write_page
from metacloak.checking.results import Check
from metacloak.files import atomic_write

REPORT_FILENAME, RESULTS_FILENAME = "check.html", "check.json"
STAGE_DIRECTORY_NAME = "check-stages-1"
"""The directory of finished stages. The number is its format."""
_MARKS = {REPORT_FILENAME: PAGE_MARK, RESULTS_FILENAME: b'"command": "check"'}


class Figures(NamedTuple):
    """The images shown for one pair. In each tuple the original is first."""

    details: tuple[Image.Image, Image.Image]
    reconstructions: tuple[Image.Image, Image.Image]
    faces: list[Image.Image]

    @classmethod
    def from_images(cls, images: Sequence[Image.Image]) -> Self:
        """Return the figures whose `to_images` is `images`."""
        return cls((images[0], images[1]), (images[2], images[3]), list(images[4:]))

    def to_images(self) -> list[Image.Image]:
        """Return the figures as the flat list that a stage stores."""
        return [*self.details, *self.reconstructions, *self.faces]


def remove_previous_report(output_directory: Path) -> None:
    """Delete the report in `output_directory`. Raise `InputError` if it is not a check's."""
    check_replaceable(output_directory, _MARKS, "a check")
    for name in _MARKS:
        (output_directory / name).unlink(missing_ok=True)


def write_report(result: Check, figures: Sequence[Figures], output_directory: Path) -> None:
    """Write both files with mode 0600.

    Args:
        result: The measurements.
        figures: The images for each of `result.photos`.
        output_directory: Where the files go.
    """
    with atomic_write(output_directory / RESULTS_FILENAME, private=True) as file:
        file.write(result.to_json().encode())
    write_page(
        output_directory / REPORT_FILENAME, "checking/report.jinja", check=result, figures=figures
    )
