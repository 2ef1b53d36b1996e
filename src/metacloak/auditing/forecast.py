"""Estimate the duration of an audit, without loading or downloading weights."""

from pathlib import Path

from metacloak.auditing.config import AuditConfig
from metacloak.auditing.pairing import PairedImages
from metacloak.auditing.planner import create_stage_planner, plan_audit
from metacloak.auditing.report import STAGE_DIRECTORY_NAME
from metacloak.auditing.results import AuditForecast, list_input_warnings
from metacloak.config.victims import VictimConfig, make_sampling_prompts
from metacloak.cost.estimates import estimate_class_image_seconds, estimate_victim_seconds
from metacloak.cost.model_info import find_model_info
from metacloak.diffusion.architectures import DOWNLOAD_BYTES
from metacloak.diffusion.devices import choose_device
from metacloak.diffusion.inventory import list_cached_models
from metacloak.diffusion.model_files import ALIASES
from metacloak.evaluation.stage_cache import StageCache
from metacloak.purifiers.specs import uses_upscaler


def forecast_audit(
    images: PairedImages, config: AuditConfig, output_directory: Path | None
) -> AuditForecast:
    """Return the work to audit `images` with `config`, less the stages in `output_directory`."""
    miniature = find_model_info(config.model, needs_unet=True).miniature
    victim = config.build_victim(miniature)
    location = ALIASES.get(config.model, config.model)
    is_local = Path(location).expanduser().exists() or list_cached_models().get(location, False)
    group_count = 2 if config.share else 1
    training_count, baseline_count = group_count * len(config.chains) * config.seeds, config.seeds
    # Stage keys contain the model's revision, which would download a model that is not local.
    if is_local and output_directory and (output_directory / STAGE_DIRECTORY_NAME).is_dir():
        plan = plan_audit(images, config, victim, create_stage_planner(config), None)
        cache = StageCache(output_directory / STAGE_DIRECTORY_NAME)
        training_count, baseline_count = plan.count_uncached_runs(cache)
    warnings = list_input_warnings(images, miniature)
    if any(map(uses_upscaler, config.chains.values())):
        warnings.append(
            "The estimate excludes the upscaler, which can take minutes for each photo."
        )
    return AuditForecast(
        model=config.model,
        miniature=miniature,
        victim=config.victim,
        recipe=victim,
        device=str(choose_device(config.device)),
        training_count=training_count,
        seconds=estimate_run_seconds(config, victim, training_count, baseline_count),
        download_bytes=None if is_local else DOWNLOAD_BYTES.get(config.model),
        warnings=warnings,
    )


def estimate_run_seconds(
    config: AuditConfig, victim: VictimConfig, training_count: int, baseline_count: int
) -> float:
    """Return the time of the victims' runs, and of any class images that are not cached.

    Args:
        config: The audit's model, class name, device and precision.
        victim: The training and sampling settings.
        training_count: The number of runs that fine-tune the model and then sample it.
        baseline_count: The number of runs that only sample it.
    """
    model, device, precision = config.model, config.device, config.precision
    prompt_count = len(make_sampling_prompts(config.class_name))
    seconds = 0.0
    for count, trains in (training_count, True), (baseline_count, False):
        if count:
            seconds += count * estimate_victim_seconds(
                model, victim, prompt_count, device, precision, trains=trains
            )
    if training_count:
        seconds += estimate_class_image_seconds(
            model, victim.training, config.class_name, device, precision
        )
    return seconds
