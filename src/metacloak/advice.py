"""Each preset's time on this machine, estimated before any weights are downloaded."""

from collections.abc import Mapping

from metacloak.config.presets import PRESETS
from metacloak.formatting import format_duration
from metacloak.protection.config import CloakConfig, ProtectConfig

MAX_PRACTICAL_SECONDS = 3600
"""Above this estimate, a user is shown the other presets."""
PRESET_SUMMARIES = {
    "instant": "changes only faces, against face recognizers",
    "laptop": "adds an attack on Stable Diffusion's encoder over the whole photo",
    "quick": "the paper's method, shortened; it may be too short to protect",
    "standard": "the paper's method",
    "strong": "the paper's method, nearly five times as long",
    "paper": "the paper's own settings, for research",
}
NOTEBOOK_ADVICE = (
    "For the paper's method without a GPU of your own, open notebooks/colab.ipynb, from this "
    "project's repository, in Google Colab."
)


def estimate_preset_seconds(image_count: int, device: str = "auto") -> dict[str, float]:
    """Return each preset's time for `image_count` portraits on `device`. Uses no network."""
    configs = {
        name: ProtectConfig.from_options({"preset": name, "device": device}).cloak
        for name in PRESETS
    }
    return {name: estimate_seconds(config, image_count) for name, config in configs.items()}


def recommend_preset(preset_seconds: Mapping[str, float]) -> str:
    """Return standard or else laptop, if its time in `preset_seconds` is practical, or instant."""
    for name in "standard", "laptop":
        if preset_seconds[name] <= MAX_PRACTICAL_SECONDS:
            return name
    return "instant"


def describe_alternatives(preset_seconds: Mapping[str, float]) -> str | None:
    """Return advice if the default preset's time in `preset_seconds` is not practical."""
    recommended = recommend_preset(preset_seconds)
    if recommended == "standard":
        return None
    return (
        f"The default preset, standard, would take about "
        f"{format_duration(preset_seconds['standard'])} here. The preset {recommended} takes about "
        f"{format_duration(preset_seconds[recommended])}, and is weaker. {NOTEBOOK_ADVICE}"
    )


def is_impractical(config: CloakConfig, image_count: int) -> bool:
    """Return whether `config` takes over `MAX_PRACTICAL_SECONDS` for `image_count` portraits."""
    return estimate_seconds(config, image_count) > MAX_PRACTICAL_SECONDS


def estimate_seconds(config: CloakConfig, image_count: int) -> float:
    """Return the time of `config` for `image_count` portraits from a phone, with one face each."""
    from metacloak.protection.forecast import estimate_portraits  # imports torch

    return estimate_portraits(config, image_count).seconds
