"""The named presets, and the visibility levels that scale them."""

from collections.abc import Mapping

from metacloak.config.base import FrozenModel
from metacloak.config.objectives import IDENTITY
from metacloak.config.settings import Settings, UploadSimulationConfig, VisibilityBudget
from metacloak.config.training import TrainingConfig

DEFAULT_PRESET = "standard"
VISIBILITY_FACTORS = {"low": 8 / 11, "medium": 1.0, "high": 16 / 11}
"""What each visibility level multiplies the radius and the step size by."""


class Preset(FrozenModel):
    """Settings, and the model that they use unless another is named."""

    model: str
    """Unused if the identity objective is the only one."""
    settings: Settings


_PAPER_SHORTENED = Settings(
    steps=300,
    steps_per_round=10,
    pool_steps=20,
    step_size=2,
    step_decay=0.9,
    momentum=0.9,
    upload=UploadSimulationConfig(jpeg_chance=0.5, crop_chance=0.4, zoom=True),
    budget=VisibilityBudget(grain=0.4),
    training=TrainingConfig(
        lora_rank=4, learning_rate=1e-4, batch_size=1, class_images=4, sampling_steps=10
    ),
)

_FAINT_BUDGET = {"budget.level": 0.44, "budget.grain": 0.27}
"""With the default `face_level`, this keeps a portrait above 33 dB and near an SSIM of 0.88."""
_STANDARD = _PAPER_SHORTENED.apply_overrides(
    {
        "objectives": {IDENTITY: {"interval": 4}, "shift": {"weight": 0.5, "interval": 3}},
        "skin_radius_fraction": 0.5,
        **_FAINT_BUDGET,
    }
)

_NO_SURROGATE = Settings(surrogates=1, pool_steps=0, look_ahead=0, surrogate_steps=0)
_INSTANT = _NO_SURROGATE.apply_overrides(
    {"objective": IDENTITY, "radius": 16, "face_level": 0.165, "steps": 60, "step_decay": 0.9}
)
_LAPTOP = _NO_SURROGATE.apply_overrides(
    {
        "objective": "shift",
        "objectives": {"shift": {"interval": 3}, IDENTITY: {"interval": 1}},
        "chroma_weight": 0,
        "transforms.flip_chance": 0,
        "steps": 48,
        "step_size": 4,
        "step_decay": 0.9,
        "momentum": 0.5,
        "random_start": 2,
        "skin_radius_fraction": 0.3,
        "transforms.max_sigma": 1.0,
        "upload": {"jpeg_chance": 0.7, "crop_chance": 0.3, "zoom": True, "head_crops": False},
        **_FAINT_BUDGET,
    }
)

PRESETS: Mapping[str, Preset] = {
    "instant": Preset(model="sd-vae", settings=_INSTANT),
    "laptop": Preset(model="sd-vae", settings=_LAPTOP),
    "quick": Preset(model="sd15", settings=_STANDARD.scale_to_steps(64)),
    "standard": Preset(model="sd15", settings=_STANDARD),
    "strong": Preset(model="sd15", settings=_STANDARD.scale_to_steps(1280)),
    "paper": Preset(model="sd21", settings=Settings()),
}
PREVIOUS_PRESET_SETTINGS: Mapping[str, Settings] = {
    "quick": _PAPER_SHORTENED.scale_to_steps(70),
    "standard": _PAPER_SHORTENED,
    "strong": _PAPER_SHORTENED.scale_to_steps(1400),
}
"""The presets that differ from version 0.1.0, as they were. Their outputs count as finished."""
