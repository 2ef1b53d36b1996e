"""The objectives on a diffusion model. Each returns a value to maximize for each image."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from kornia.metrics import ssim
from torch import Generator, Tensor

from metacloak.cloak.validation import validate_plugin_output
from metacloak.config.objectives import OBJECTIVES
from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.diffusion.model import LatentDiffusionModel, NoiseSample
from metacloak.mini.recognizer import INPUT_SIZE, load_portrait_recognizer
from metacloak.registry import resolve_function

MIST_WEIGHT = 1e4 / (4 * 64 * 64)
"""Mist's weight on the denoising error, rescaled for a mean over the latents in place of a sum."""
GLAZE_WEIGHT, GLAZE_MAX_DISSIMILARITY = 30, 0.05
EDIT_STRENGTH, EDIT_STEP_COUNT = 0.5, 8


class Batch(NamedTuple):
    """The inputs of an objective. Images are NCHW in [0, 1]."""

    images: Tensor
    """The protected images, under this step's transforms."""
    originals: Tensor
    """The clean images, under the same transforms."""
    text: Tensor
    """The embedding of the subject prompt, with a row for each image."""
    noise: NoiseSample
    target: Tensor
    """The target image's latents; or the originals', if the spec's `reference` is `latents`."""


def compute_denoising_objective(model: LatentDiffusionModel, batch: Batch) -> Tensor:
    """Equation 9: the denoising error."""
    return model.compute_denoising_error(model.encode(batch.images), batch.text, batch.noise)


def compute_mist_objective(model: LatentDiffusionModel, batch: Batch) -> Tensor:
    """The denoising error, minus the distance from the latents to the target's."""
    moments = model.encode(batch.images)
    error = model.compute_denoising_error(moments, batch.text, batch.noise)
    return MIST_WEIGHT * error - _compute_mse(moments[:, 0], batch.target)


def compute_encoder_objective(model: Autoencoder, batch: Batch) -> Tensor:
    """PhotoGuard's encoder attack: move the latents to the target's."""
    return -_compute_mse(model.encode(batch.images)[:, 0], batch.target)


def compute_edit_objective(model: LatentDiffusionModel, batch: Batch) -> Tensor:
    """PhotoGuard's diffusion attack: make a four-step edit end in plain gray."""
    edited = model.run_img2img(
        batch.images, batch.text, batch.noise.epsilon, EDIT_STRENGTH, EDIT_STEP_COUNT
    )
    return -_compute_mse(edited, 0.5)


def compute_glaze_objective(model: Autoencoder, batch: Batch) -> Tensor:
    """The encoder attack, with a penalty on structural dissimilarity above a threshold."""
    dissimilarity: Tensor = (1 - ssim(batch.images, batch.originals, 11).mean((1, 2, 3))) / 2
    penalty = (dissimilarity - GLAZE_MAX_DISSIMILARITY).relu()
    return compute_encoder_objective(model, batch) - GLAZE_WEIGHT * penalty


def compute_ace_objective(model: LatentDiffusionModel, batch: Batch) -> Tensor:
    """Move the predicted noise to the target's latents."""
    predicted = model.predict_noise(model.encode(batch.images), batch.text, batch.noise)
    return -_compute_mse(predicted, batch.target)


def compute_pid_objective(model: Autoencoder, batch: Batch) -> Tensor:
    """The distance of the unscaled posterior's mean and log-variance from the original's."""
    with torch.no_grad():
        clean_mean, clean_deviation = model.encode(batch.originals).unbind(1)
    mean, deviation = model.encode(batch.images).unbind(1)
    scale = model.latent_format.scaling_factor
    log_variance_distance = _compute_mse(2 * deviation.log(), 2 * clean_deviation.log())
    return _compute_mse(mean, clean_mean) / scale**2 + log_variance_distance


def compute_shift_objective(model: Autoencoder, batch: Batch) -> Tensor:
    """The squared distance of the posterior's mean from that of the clean image."""
    return _compute_mse(model.encode(batch.images)[:, 0], batch.target)


def compute_portrait_objective(model: Autoencoder, batch: Batch) -> Tensor:
    """The identity objective for a miniature, whose portraits fill the view.

    It is minus the cosine to the original's embedding, averaged over shifts by 0 to 3 pixels so
    that the result does not depend on the recognizer's grid of patches.
    """
    recognizer = load_portrait_recognizer(batch.images.device)
    images, originals = (
        F.interpolate(x, INPUT_SIZE, mode="area") for x in (batch.images, batch.originals)
    )
    shifts = (0, 0), (1, -2), (-2, 1), (-1, -1)
    shifted = [F.pad(images, (x, -x, y, -y), mode="replicate") for x, y in shifts]
    embeddings = recognizer(torch.cat(shifted)).unflatten(0, (len(shifts), -1))
    with torch.no_grad():
        original_embeddings = recognizer(originals)
    return -F.cosine_similarity(embeddings, original_embeddings[None], dim=2).mean(0)


def make_target_image(kind: str, side_length: int) -> Tensor:
    """Return a CHW image of `side_length`: gray if `kind` is `grey`, or else tiles of rings."""
    if kind == "grey":
        return torch.full((3, side_length, side_length), 0.5)
    center_distances = (torch.arange(side_length) % 32 - 15.5).abs()
    return ((center_distances[:, None] + center_distances) // 4 % 2).expand(3, -1, -1)


class ObjectiveGradient:
    """The gradient of one objective on one model."""

    def __init__(self, model: Autoencoder, name: str, target: str = "pattern") -> None:
        """`name` is the objective, and `target` the kind of image that a targeted one aims at."""
        self.spec = OBJECTIVES[name]
        self._model, self._name = model, name
        self._function = resolve_function(self.spec.function)
        self._target = torch.empty(0)
        if self.spec.needs_target:
            self._target = model.encode(make_target_image(target, model.resolution)[None])[:, 0]

    def __call__(
        self,
        images: Tensor,
        references: Tensor,
        text: Tensor,
        generator: Generator,
        timesteps: Tensor | None = None,
    ) -> Tensor:
        """Return the gradient with respect to `images`, under new noise at any of `timesteps`.

        `references` has a row for each image, with what `spec.reference` names.
        """
        if isinstance(self._model, LatentDiffusionModel):
            noise = self._model.sample_noise(len(images), generator, timesteps)
        else:
            noise = NoiseSample(*torch.empty(3, len(images), 0))
        inputs = images, references, text.expand(len(images), -1, -1), *noise
        return self._model.gradient_runner.compute_input_gradient(
            self.compute_value, *inputs, replay=self.spec.supports_cuda_graph
        )

    def compute_value(
        self, images: Tensor, references: Tensor, text: Tensor, *noise: Tensor
    ) -> Tensor:
        """Return the objective for each of `images`. The arguments are as for a call."""
        target = references if self.spec.reference == "latents" else self._target
        batch = Batch(images, references, text, NoiseSample(*noise), target)
        values = self._function(self._model, batch)
        return validate_plugin_output(f"objective {self._name}", values, images, images.shape[:1])


def _compute_mse(values: Tensor, target: Tensor | float) -> Tensor:
    return (values - target).square().mean((1, 2, 3))
