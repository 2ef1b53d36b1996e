"""Estimate each preset's time and memory on this machine, without a download."""

from metacloak.config.presets import PRESETS
from metacloak.cost.model_info import find_model_info
from metacloak.doctor.results import (
    ESTIMATE_IMAGE_COUNT,
    RUNTIME_OVERHEAD_BYTES,
    PresetEstimate,
    SystemInfo,
)
from metacloak.errors import DownloadError, ModelError
from metacloak.formatting import format_size
from metacloak.hub import forbid_downloads
from metacloak.protection.config import ProtectConfig
from metacloak.protection.forecast import estimate_portraits


def estimate_presets(model_name: str | None, system: SystemInfo) -> list[PresetEstimate]:
    """Return an estimate for each preset.

    Args:
        model_name: Replaces the model of each preset that can use it.
        system: The device, and its free memory.

    Raises:
        ModelError: If `model_name` cannot be loaded, or if its configs are not on this machine.
    """
    try:
        with forbid_downloads():
            return [_estimate_preset(preset, model_name, system) for preset in PRESETS]
    except DownloadError as error:
        raise ModelError(
            f"The configs of {model_name!r} are not cached, and doctor downloads nothing.",
            hint="A dry run of protect with this model fetches them.",
        ) from error


def _estimate_preset(preset: str, model_name: str | None, system: SystemInfo) -> PresetEstimate:
    settings, options = PRESETS[preset].settings, {"preset": preset, "device": system.device}
    if model_name and settings.frame_terms:
        is_usable = find_model_info(model_name).has_unet or not settings.needs_unet
        if is_usable:
            options["model"] = model_name
    config = ProtectConfig.from_options(options).cloak
    estimate = estimate_portraits(config, ESTIMATE_IMAGE_COUNT)
    shortage = _describe_device_shortage(estimate.peak_memory_bytes, system) or estimate.shortage
    return PresetEstimate(
        preset=preset,
        model=config.model_names[0] if config.model_names else settings.face_model,
        seconds=estimate.seconds,
        peak_memory_bytes=estimate.peak_memory_bytes,
        fits=shortage is None,
        shortage=shortage,
    )


def _describe_device_shortage(peak_bytes: int, system: SystemInfo) -> str | None:
    required_bytes = peak_bytes + RUNTIME_OVERHEAD_BYTES
    if required_bytes <= system.free_bytes:
        return None
    hint = "Close other programs" if required_bytes <= system.total_bytes else "Use another device"
    return (
        f"It needs about {format_size(required_bytes)} on {system.device}, where "
        f"{format_size(system.free_bytes)} is free. {hint}, or choose a smaller model or a preset "
        "that fits."
    )
