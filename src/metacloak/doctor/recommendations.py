"""Turn the findings of `diagnose` into sentences that say what to do."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from metacloak.advice import describe_alternatives
from metacloak.config.presets import DEFAULT_PRESET
from metacloak.diffusion.model_files import ALIASES
from metacloak.doctor.results import ModelStatus, OptionalDependency, PresetEstimate, SystemInfo
from metacloak.formatting import format_size


def advise_on_presets(estimates: Sequence[PresetEstimate], model_name: str | None) -> Iterator[str]:
    """Yield advice on the presets that are slow, do not fit, or cannot use `model_name`."""
    if not estimates:
        return
    default_estimate = next(item for item in estimates if item.preset == DEFAULT_PRESET)
    if model_name and default_estimate.model != model_name:
        yield (
            f"{model_name} is a VAE alone, so it applies only to the preset laptop and to methods "
            "that need no UNet. The other presets are estimated with their own models."
        )
    if alternatives := describe_alternatives({item.preset: item.seconds for item in estimates}):
        yield alternatives
    presets_by_shortage = defaultdict(list)
    for estimate in estimates:
        if estimate.shortage:
            presets_by_shortage[estimate.shortage].append(estimate.preset)
    for shortage, presets in presets_by_shortage.items():
        yield f"Not enough memory for {', '.join(presets)}. {shortage}"


def advise_on_download(model: ModelStatus, system: SystemInfo) -> Iterator[str]:
    """Yield the size of the download that `model` needs, and whether it fits on the disk."""
    if not model.download_bytes:
        return
    advice = (
        f"{model.name} is not cached: its first run downloads about "
        f"{format_size(model.download_bytes)}. Offline, copy {ALIASES[model.name]} from another "
        "machine, and set `model` to its directory."
    )
    if model.download_bytes > system.disk_free_bytes:
        advice += (
            " The disk has too little space for it: free some, or set HF_HOME to another disk."
        )
    yield advice


def advise_on_extras(extras: Sequence[OptionalDependency]) -> Iterator[str]:
    """Yield the command that installs each incomplete extra of `extras`."""
    for extra in extras:
        if extra.missing:
            yield f"For {extra.purpose}: pip install {shlex.join(extra.missing)}"
