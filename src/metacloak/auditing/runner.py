"""Plan the stages of an audit, run them, and derive the verdict from their scores."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image

from metacloak.auditing.config import AuditConfig
from metacloak.auditing.forecast import estimate_run_seconds
from metacloak.auditing.migration import import_flat_stage_files
from metacloak.auditing.pairing import PairedImages
from metacloak.auditing.planner import AuditPlan, VictimRun, create_stage_planner, plan_audit
from metacloak.auditing.records import (
    GroupResult,
    ImageDistortion,
    PurifierDistortion,
    PurifierResult,
    SeedResult,
)
from metacloak.auditing.report import STAGE_DIRECTORY_NAME
from metacloak.auditing.results import Audit, list_input_warnings
from metacloak.auditing.verdict import combine_verdicts
from metacloak.auditing.verdict_metrics import VerdictMetrics, summarize_runs
from metacloak.cost.model_info import read_model_info
from metacloak.diffusion.devices import translate_oom_errors
from metacloak.diffusion.trainer import import_adam_8bit
from metacloak.errors import MetricUnavailableError
from metacloak.evaluation.scheduler import discard_damaged_stages, find_uncached_stages, run_stages
from metacloak.evaluation.stage_cache import StageCache
from metacloak.imaging.distortion import (
    measure_distortion,
    measure_largest_change,
    measure_mean_distortion,
)
from metacloak.imaging.reader import InputImage
from metacloak.metrics.lpips import load_lpips
from metacloak.progress import Operation, ProgressTracker
from metacloak.purifiers.specs import changes_geometry, uses_upscaler

LpipsFunction = Callable[[Image.Image, Image.Image], float]


def evaluate_protection(
    images: PairedImages, config: AuditConfig, output_directory: Path, progress: ProgressTracker
) -> Operation[Audit]:
    """Run an audit. Every model that it needs is obtained before any training.

    Args:
        images: The training images and the references.
        config: The audit's options.
        output_directory: The parent of the stage cache.
        progress: The tracker of the whole audit.
    """
    start_time = time.monotonic()
    planner = create_stage_planner(config)
    model = read_model_info(config.model, needs_unet=True)
    victim = config.build_victim(model.miniature)
    if victim.training.adam_8bit:
        import_adam_8bit()
    planner.identify_model(config.model)  # downloads it
    with translate_oom_errors("another purifier"):
        for chain in config.chains.values():
            planner.make_purifier_pipeline(config.model, config.class_name).verify_models(chain)

    yield progress.report("metrics")
    metrics = VerdictMetrics(config, images.references, model.miniature)
    lpips, unavailable = None, dict(metrics.evaluator.unavailable)
    if metrics.reports_lpips:
        try:
            lpips = load_lpips()
        except MetricUnavailableError as error:
            unavailable["lpips"] = str(error)
    for name, reason in unavailable.items():
        yield progress.report(notice=f"Unavailable: {name}. {reason}")

    plan = plan_audit(images, config, victim, planner, metrics.evaluator)
    cache = StageCache(output_directory / STAGE_DIRECTORY_NAME)
    discard_damaged_stages(plan.list_targets(), cache)  # the report reads every stage
    import_flat_stage_files(plan, config, planner, cache)
    progress.device = planner.device
    total_cost = sum(stage.cost for stage in find_uncached_stages(plan.list_targets(), cache))
    if total_cost:
        seconds = estimate_run_seconds(config, victim, *plan.count_uncached_runs(cache))
        progress.seconds_per_cost = seconds / total_cost or None
    yield from run_stages(plan.list_targets(), cache, progress)

    yield progress.finish("measuring")
    baseline = _read_group(plan.baseline_runs, cache)
    trials = [_evaluate_purifier(name, plan, baseline, metrics, cache) for name in plan.trials]
    verdict, reason = combine_verdicts({trial.purifier: trial.finding for trial in trials})
    pairs = zip(images.clean, images.protected, strict=True)
    return Audit(
        verdict=verdict,
        reason=reason,
        model=config.model,
        miniature=model.miniature,
        resolution=model.resolution,
        victim=config.victim,
        recipe=victim,
        class_name=config.class_name,
        prompts=plan.prompts,
        protected_photos=plan.protected_count,
        references="held out" if images.held_out else "training photos",
        identity_judge=metrics.identity_metric,
        quality_judge=metrics.quality_metric,
        upscaler=planner.upscaler if any(map(uses_upscaler, config.chains.values())) else None,
        metrics=metrics.evaluator.sources,
        unavailable=unavailable,
        photos=[_measure_cloak(clean, protected, lpips) for clean, protected in pairs],
        strangers=baseline,
        trials=trials,
        device=planner.device,
        seconds=round(time.monotonic() - start_time, 1),
        warnings=list_input_warnings(images, model.miniature) + metrics.warnings,
    )


def _read_group(runs: Sequence[VictimRun], cache: StageCache) -> GroupResult:
    results = [
        SeedResult(
            seed=run.seed,
            sheet=f"{cache.get_relative_path(run.fine_tuning)}/0.png",
            scores=cache.load_output(run.scoring).metadata["scores"],
        )
        for run in runs
    ]
    return summarize_runs(results)


def _evaluate_purifier(
    name: str, plan: AuditPlan, baseline: GroupResult, metrics: VerdictMetrics, cache: StageCache
) -> PurifierResult:
    trial, distortion = plan.trials[name], None
    clean = _read_group(trial.clean.runs, cache)
    protected = _read_group(trial.protected.runs, cache)
    if not changes_geometry(trial.chain):
        originals = cache.load_output(plan.trials["none"].clean.purification).images
        purified = cache.load_output(trial.protected.purification).images
        # Rounding in a purifier's resize can leave an image one pixel longer.
        pairs = (
            (original, image.resize(original.size))
            for original, image in zip(originals, purified, strict=True)
        )
        mean = measure_mean_distortion(pairs)
        distortion = PurifierDistortion(psnr=mean.psnr, ssim=mean.ssim)
    finding = metrics.compute_verdict(baseline, clean, protected)
    return PurifierResult(
        purifier=name, finding=finding, cost=distortion, clean=clean, protected=protected
    )


def _measure_cloak(
    clean: InputImage, protected: InputImage, lpips: LpipsFunction | None
) -> ImageDistortion:
    pair = clean.load_pixels(), protected.load_pixels()
    distortion = measure_distortion(*pair)
    return ImageDistortion(
        clean=Path(clean.name).name,
        protected=Path(protected.name).name,
        psnr=distortion.psnr,
        ssim=distortion.ssim,
        lpips=lpips(*pair) if lpips else None,
        largest_change=measure_largest_change(*pair),
    )
