"""The base class of one image's cloak. It stays on the host; `PerturbationBatch` optimizes it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from PIL import Image, ImageChops
from torch import nn

from metacloak.cloak.face_perturbation import FacePerturbation
from metacloak.cloak.pattern import PatternState
from metacloak.cloak.regions import ImageRegion, compute_head_box
from metacloak.config.settings import Settings
from metacloak.faces.face import Face
from metacloak.imaging.transforms import compute_training_size

_MAX_GRAY_CHANNEL_DIFFERENCE = 2
"""In grey levels: the rounding error that a codec leaves between a gray image's channels."""


class Perturbation(PatternState, ABC):
    """A pattern for the whole image, and one more for each face if the identity objective is on."""

    def __init__(
        self,
        image: Image.Image,
        resolution: int,
        settings: Settings,
        pattern_size: tuple[int, int],
        faces: Sequence[Face],
    ) -> None:
        """Create the regions of `image`.

        Args:
            image: The original.
            resolution: The side length of the trainer's images.
            settings: The algorithm's settings.
            pattern_size: The width and height of the pattern that the regions resample.
            faces: The faces in `image`.
        """
        super().__init__()
        self.settings = settings
        self.downscale_factor = min(image.size) / resolution
        self.is_grayscale = _is_grayscale(image)
        self.face_count = len(faces) if settings.detects_faces else None
        self.face_perturbations: list[FacePerturbation] = []
        rgb_image = image if image.mode == "RGB" else image.convert("RGB")
        training_size = compute_training_size(image.size, resolution)
        self.full_region = ImageRegion(rgb_image, (0, 0, *image.size), training_size, pattern_size)
        self.head_regions = nn.ModuleList()
        if settings.upload.zoom and settings.upload.head_crops:
            boxes = (compute_head_box(face, image.size) for face in faces)
            self.head_regions.extend(
                ImageRegion(rgb_image, box, (resolution, resolution), pattern_size)
                for box in boxes
                if box
            )

    @property
    def regions(self) -> list[ImageRegion]:
        """The full region, and then the heads."""
        return [module for module in self.modules() if isinstance(module, ImageRegion)]

    @property
    def is_landscape(self) -> bool:
        _, height, width = self.full_region.clean.shape
        return width > height

    @abstractmethod
    def apply_to_image(self, image: Image.Image) -> Image.Image:
        """Return the original `image` with the cloak. The bound is enforced on its 8-bit pixels."""


def _is_grayscale(image: Image.Image) -> bool:
    """Return whether `image` is gray, even if it is stored as RGB."""
    if "R" not in image.mode:
        return True
    green = image.getchannel("G")
    histograms = (ImageChops.difference(image.getchannel(name), green).histogram() for name in "RB")
    return not any(any(counts[_MAX_GRAY_CHANNEL_DIFFERENCE + 1 :]) for counts in histograms)
