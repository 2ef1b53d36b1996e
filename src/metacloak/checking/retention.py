"""Estimate how much of a written cloak a copy retains, apart from codec noise."""

from typing import NamedTuple

import cv2
import numpy as np
import numpy.typing as npt
from PIL import Image

from metacloak.checking.pairing import ImagePair, WrittenFile
from metacloak.checking.results import CloakCheck
from metacloak.checking.treatment import ControlledImage, read_with_control, resize_image
from metacloak.protection.verification import has_perturbation

MAX_PIXEL_COUNT = 1_500_000
"""Larger images are compared at this size, which exceeds that of any trainer."""
MIN_FRACTION, MIN_STANDARD_ERRORS = 0.1, 3
"""A cloak is detected from this fraction, if that is this many standard errors above 0."""
MAX_STANDARD_ERROR = 0.1
_BLOCK_SIZE = 16
"""Codec errors are correlated within a macroblock, so the standard error is clustered by block."""

_UNCLOAKED_REASON = "It has the pixels of the original, apart from resizing and compression."
_NO_TRACE_REASON = (
    "It has no trace of the cloak that protect wrote: it is a copy of the original or of another "
    "cloak, or resizing and compression removed the cloak."
)
_NOT_ALIGNED_REASON = "It was cropped or shifted, so it is not aligned with the original."
_TOO_NOISY_REASON = (
    "It differs too much from the original to separate the cloak from other changes."
)
_NO_WRITTEN_FILE_REASON = (
    "It is not a file that protect wrote, and the file that it came from was not found, so a "
    "cloak cannot be told from compression. It may have no cloak. Give that file as `written`."
)


class Retention(NamedTuple):
    """The regression coefficient of a copy's change on the cloak: 1 is all of it, 0 is none."""

    fraction: float
    standard_error: float

    @property
    def is_detected(self) -> bool:
        """Whether `fraction` is both large enough and significantly above 0."""
        return self.fraction >= max(MIN_FRACTION, MIN_STANDARD_ERRORS * self.standard_error)

    def get_reported_fraction(self) -> float | None:
        """Return `fraction` within [0, 1]: 0 if it may be noise, None if it is too uncertain."""
        if self.standard_error > MAX_STANDARD_ERROR:
            return None
        return min(self.fraction, 1.0) if self.is_detected else 0.0


def check_cloak(
    pair: ImagePair,
    original: Image.Image,
    protected: ControlledImage,
    uploaded: ControlledImage,
    aligned: bool,
) -> tuple[CloakCheck, WrittenFile | None]:
    """Return the state of the cloak, and the candidate that it came from.

    Args:
        pair: The files.
        original: The pixels of `pair.original`.
        protected: The pixels of `pair.protected`, and their control.
        uploaded: `protected` after a simulated upload.
        aligned: Whether `protected` is neither cropped nor shifted.
    """
    if not has_perturbation(protected.control, protected.image):
        return CloakCheck(status="absent", remaining=0, reason=_UNCLOAKED_REASON), None
    if not aligned:
        return CloakCheck(status="unknown", reason=_NOT_ALIGNED_REASON), None
    if not pair.candidates:
        return CloakCheck(status="unknown", reason=_NO_WRITTEN_FILE_REASON), None

    def measure_candidate(file: WrittenFile) -> tuple[Retention, Retention, WrittenFile]:
        is_intact = file.image.digest == pair.protected.digest
        written = protected if is_intact else read_with_control(file.image, original)
        as_is = Retention(1, 0) if is_intact else measure_retention(original, written, protected)
        return as_is, measure_retention(original, written, uploaded), file

    as_is, after_upload, file = max(map(measure_candidate, pair.candidates), key=lambda row: row[0])
    remaining, name = as_is.get_reported_fraction(), file.image.name
    if remaining is None:
        return CloakCheck(status="unknown", written=name, reason=_TOO_NOISY_REASON), None
    if not remaining and pair.has_missing_candidate:
        return CloakCheck(status="unknown", reason=_NO_WRITTEN_FILE_REASON), None
    if not remaining:
        return CloakCheck(status="absent", written=name, remaining=0, reason=_NO_TRACE_REASON), None
    cloak = CloakCheck(
        status="intact" if file.image.digest == pair.protected.digest else "detected",
        written=name,
        remaining=remaining,
        remaining_after_upload=after_upload.get_reported_fraction(),
    )
    return cloak, file


def measure_retention(
    original: Image.Image, written: ControlledImage, copy: ControlledImage
) -> Retention:
    """Regress the change in `copy` on the cloak in `written`. Both are of `original`.

    The covariates absorb what a site does to any image: brightness, contrast, sharpening or
    smoothing, and the error of each codec.
    """
    scale = min(1, (MAX_PIXEL_COUNT / (written.image.width * written.image.height)) ** 0.5)
    size = round(written.image.width * scale), round(written.image.height * scale)

    def convert_to_array(image: Image.Image) -> npt.NDArray[np.float32]:
        return np.asarray(resize_image(image, size), np.float32)

    clean, written_control, copy_control = map(
        convert_to_array, (original, written.control, copy.control)
    )
    covariates = np.stack(
        [
            np.ones_like(clean),
            clean - clean.mean(),
            *(clean - cv2.GaussianBlur(clean, (0, 0), sigma) for sigma in (0.7, 2)),
            written_control - clean,
            copy_control - clean,
        ],
        dtype=np.float64,
    ).reshape(-1, clean.size)
    inverse_gram = np.linalg.pinv(covariates @ covariates.T, hermitian=True)

    def remove_covariates(difference: npt.NDArray[np.float32]) -> npt.NDArray[np.float64]:
        values = difference.ravel()
        return np.asarray(values - inverse_gram @ (covariates @ values) @ covariates, np.float64)

    cloak = remove_covariates(convert_to_array(written.image) - written_control)
    change = remove_covariates(convert_to_array(copy.image) - copy_control)
    energy = float(cloak @ cloak)
    if energy < 1:
        return Retention(0, float("inf"))
    fraction = float(cloak @ change) / energy
    scores = (cloak * (change - fraction * cloak)).reshape(clean.shape).sum(2)
    for axis in 0, 1:
        scores = np.add.reduceat(scores, np.arange(0, scores.shape[axis], _BLOCK_SIZE), axis)
    return Retention(fraction, float(np.linalg.norm(scores)) / energy)
