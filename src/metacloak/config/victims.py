"""The attacker's training settings: the paper's, and those of real trainers. Imports no torch."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from metacloak.config.base import FrozenModel, Overrides
from metacloak.config.settings import TransformConfig
from metacloak.config.training import TrainingConfig
from metacloak.registry import get_by_name

NO_TRANSFORMS = TransformConfig(blur_kernel=1, flip_chance=0)

_RELEASED_FIELDS = {
    "steps",
    "resampler",
    "centre_crop",
    "transforms",
    "training",
    "pictures",
    "sampling_steps",
}
_RELEASED_TRAINING_FIELDS = {
    "lora_rank",
    "textual_inversion",
    "adam_8bit",
    "learning_rate",
    "batch_size",
    "text_encoder",
    "prior_weight",
    "class_images",
    "sampling_steps",
}
"""The fields of version 0.1.0. Any other is in a cache key only if it differs from its default."""


class VictimConfig(FrozenModel):
    """How a model is fine-tuned and then sampled. The defaults are the paper's."""

    training: TrainingConfig = TrainingConfig()
    steps: int = Field(default=1000, ge=1)
    """Training steps."""
    resampler: Literal["bilinear", "bicubic", "lanczos", "box"] = "bilinear"
    """The filter that resizes each image to the model's resolution."""
    centre_crop: bool = True
    """Train on the central square. Otherwise the square has a random offset."""
    transforms: TransformConfig = NO_TRANSFORMS
    """The augmentation of each training image."""
    pictures: int = Field(default=16, ge=2, le=256)
    """Images generated for each of the two prompts."""
    sampling_steps: int = Field(default=50, ge=1, le=500)
    """Denoising steps for each generated image."""
    fixed_crop: bool = False
    """Without `centre_crop`, sample each image's offset once, and not in every step."""

    def get_cache_key_fields(self, trains: bool) -> object:
        """Return what the samples depend on. Stage keys store a digest of its `repr`.

        Args:
            trains: False for the samples of the untuned model.
        """
        if not trains:
            return self.pictures, self.sampling_steps
        training_fields = _dump_key_fields(self.training, _RELEASED_TRAINING_FIELDS)
        return _dump_key_fields(self, _RELEASED_FIELDS) | {"training": training_fields}


def _dump_key_fields(config: FrozenModel, released_names: set[str]) -> dict[str, Any]:
    changed_names = config.model_dump(exclude_defaults=True).keys()
    return config.model_dump(include=released_names | changed_names)


def _make_training(learning_rate: float, **fields: Any) -> TrainingConfig:
    """Return settings that, unless `fields` differ, train only the UNet on one image a step."""
    fields = {"batch_size": 1, "text_encoder": False, "class_images": 0} | fields
    return TrainingConfig(learning_rate=learning_rate, **fields)


VICTIMS: Mapping[str, VictimConfig] = {
    "lora": VictimConfig(
        training=_make_training(1e-4, lora_rank=4),
        steps=500,
        resampler="lanczos",
        centre_crop=False,
    ),
    "lora-mean": VictimConfig(
        training=_make_training(1e-4, lora_rank=4, posterior_mean=True),
        steps=500,
        resampler="lanczos",
        centre_crop=False,
    ),
    "dreambooth": VictimConfig(),
    "textual-inversion": VictimConfig(
        training=_make_training(2e-3, textual_inversion=True, batch_size=4, prompt_templates=True),
        steps=3000,
        resampler="bicubic",
        transforms=TransformConfig(blur_kernel=1),
    ),
    "diffusers": VictimConfig(training=_make_training(5e-6), steps=400, centre_crop=False),
    "diffusers-prior": VictimConfig(
        training=_make_training(5e-6, class_images=200), steps=800, centre_crop=False
    ),
    "kohya": VictimConfig(
        training=_make_training(2e-6, text_encoder=True), steps=1600, resampler="box"
    ),
    "replicate": VictimConfig(
        training=_make_training(1e-6, text_encoder=True, class_images=50),
        steps=2000,
        centre_crop=False,
        fixed_crop=True,
    ),
    "replicate-lora": VictimConfig(
        training=_make_training(1e-4, lora_rank=32, batch_size=4, token_learning_rate=3e-4),
        steps=1000,
        resampler="bicubic",
    ),
}


def build_victim_config(
    name: str, steps: int | None, transform: bool, overrides: Overrides
) -> VictimConfig:
    """Return a victim's settings with the caller's changes.

    Args:
        name: A key of `VICTIMS`.
        steps: The training steps, or None for the victim's own.
        transform: Blur and flip every training image, as in the paper's second setting.
        overrides: Any other fields. They are applied last.
    """
    victim = get_by_name("victim", name, VICTIMS)
    if steps is not None:
        victim = victim.apply_overrides({"steps": steps})
    if transform:
        victim = victim.apply_overrides({"transforms": TransformConfig()})
    return victim.apply_overrides(overrides)


def make_sampling_prompts(class_name: str) -> list[str]:
    """Return the paper's two prompts for a subject of `class_name`."""
    return [f"a photo of sks {class_name}", f"a dslr portrait of sks {class_name}"]
