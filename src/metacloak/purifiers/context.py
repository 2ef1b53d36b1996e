"""What a purifier may use besides its image."""

from dataclasses import dataclass
from typing import Protocol

from torch import Generator, Tensor

from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.diffusion.model import LatentDiffusionModel
from metacloak.faces.detection import FaceDetector


class UpscaleFunction(Protocol):
    """Enlarges NCHW images four times, with the arguments of `Upscaler.upscale_images`."""

    def __call__(
        self,
        images: Tensor,
        noise_level: int,
        generator: Generator,
        *,
        prompt: str,
        guidance_scale: float,
    ) -> Tensor: ...


@dataclass
class PurifierContext:
    """The attacker's settings, and the models that the chain's specs ask for."""

    resolution: int
    """The attacker's training size, in pixels."""
    class_name: str
    upscale: UpscaleFunction
    model: LatentDiffusionModel | None = None
    """The attacker's model, for `uses_model`."""
    autoencoder: Autoencoder | None = None
    """A VAE other than the attacker's, for `uses_autoencoder`."""
    detect_faces: FaceDetector | None = None
    """For `uses_face_detector`, unless the attacker's model is a miniature."""
