"""Apply a chain of purifiers to images."""

import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from PIL import Image

from metacloak.config.adaptation import is_miniature
from metacloak.config.fields import DEFAULT_CLASS_NAME
from metacloak.config.subject_class import is_person
from metacloak.diffusion.devices import choose_device, release_cached_memory
from metacloak.diffusion.loading import get_model_revision, load_autoencoder, load_model
from metacloak.diffusion.upscaler import load_upscaler
from metacloak.errors import InputError, ModelError
from metacloak.faces.detection import FaceDetector, load_face_detector
from metacloak.purifiers.autoencoding import choose_other_autoencoder
from metacloak.purifiers.context import PurifierContext
from metacloak.purifiers.restoration import GUIDANCE_SCALE, format_prompt, upscale_lanczos
from metacloak.purifiers.specs import (
    DEFAULT_UPSCALER,
    LANCZOS,
    PURIFIERS,
    PurifierChain,
    uses_accelerator,
    uses_autoencoder,
    uses_face_detector,
    uses_model,
    uses_upscaler,
)
from metacloak.registry import resolve_function

FACE_DETECTOR = "yunet"


@dataclass(frozen=True)
class PurifierPipeline:
    """The purifiers of one attacker. It holds no model between calls.

    Attributes:
        model_name: The model that the attacker trains.
        resolution: That model's training size, in pixels.
        device: The device of the purifiers' networks.
        upscaler: A hub id, a directory or `LANCZOS`.
        class_name: The subject's class, which the upscaler's prompt names.
    """

    model_name: str
    resolution: int
    device: str = "auto"
    upscaler: str = DEFAULT_UPSCALER
    class_name: str = DEFAULT_CLASS_NAME

    def verify_models(self, chain: PurifierChain) -> None:
        """Load the models of `chain`, so that a `ModelError` comes before any training."""
        list(self.iter_purified([], chain, 0))

    def get_cache_key_fields(self, chain: PurifierChain) -> list[object]:
        """Return what determines the output of `chain` beyond the fields of version 0.1.0.

        The list is empty if the chain is defined as in that version, whose stages stay valid.
        """
        fields: list[object] = []
        if self._has_upscaler_network and any(PURIFIERS[name].uses_prompt for name in chain):
            fields.append(("prompt", format_prompt(self.class_name), GUIDANCE_SCALE))
        if uses_autoencoder(chain):
            fields.append(("vae", get_model_revision(choose_other_autoencoder(self.model_name))))
        if uses_face_detector(chain):
            fields.append(("face detector", self._choose_face_detector()))
        return fields

    def iter_purified(
        self, images: Iterable[Image.Image], chain: PurifierChain, seed: int
    ) -> Iterator[Image.Image]:
        """Yield each of `images` in RGB after `chain`, seeded by `seed` and its index."""
        functions = [resolve_function(PURIFIERS[name].function) for name in chain]
        seed_generator = torch.Generator().manual_seed(seed)
        context = self._load_context(chain)
        try:
            for image in images:
                image_seed = int(torch.randint(2**62, (), generator=seed_generator))
                generator = torch.Generator().manual_seed(image_seed)
                purified = image.convert("RGB")
                for function in functions:
                    purified = function(purified, generator, context)
                yield purified
        finally:
            del context
            if uses_accelerator(chain):
                gc.collect()
                release_cached_memory(choose_device(self.device))

    @property
    def _has_upscaler_network(self) -> bool:
        return self.upscaler.lower() != LANCZOS

    def _choose_face_detector(self) -> str | None:
        """Return None for a miniature, whose drawn portraits need no detector."""
        if not is_person(self.class_name):
            raise InputError(
                f"The purifier face-crop needs a face, but the class is {self.class_name!r}."
            )
        return None if is_miniature(self.model_name) else FACE_DETECTOR

    def _load_face_detector(self) -> FaceDetector | None:
        name = self._choose_face_detector()
        try:
            return load_face_detector(name) if name else None
        except ModelError as error:  # its hint names `face_detector`, which only `protect` takes
            error.hint = "Check the connection, or choose a purifier other than face-crop."
            raise

    def _load_context(self, chain: PurifierChain) -> PurifierContext:
        context = PurifierContext(self.resolution, self.class_name, upscale_lanczos)
        if uses_face_detector(chain):
            context.detect_faces = self._load_face_detector()
        if not uses_accelerator(chain):
            return context
        device = choose_device(self.device)
        if uses_upscaler(chain) and self._has_upscaler_network:
            context.upscale = load_upscaler(self.upscaler, device).upscale_images
        if uses_model(chain):
            context.model = load_model(self.model_name, device)
        if uses_autoencoder(chain):
            autoencoder_name = choose_other_autoencoder(self.model_name)
            context.autoencoder = load_autoencoder(autoencoder_name, device)
        return context
