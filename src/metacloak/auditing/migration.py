"""Import the stages that version 0.1.0 stored as single files, so that no training is repeated."""

from collections.abc import Sequence

from PIL import Image

from metacloak.auditing.config import AuditConfig
from metacloak.auditing.planner import AuditPlan, GroupPlan, VictimRun
from metacloak.cache import compute_digest, load_cached_image
from metacloak.diffusion.devices import choose_device, choose_dtype
from metacloak.diffusion.loading import load_model
from metacloak.evaluation.planner import StagePlanner
from metacloak.evaluation.scheduler import run_uncached_stage
from metacloak.evaluation.stage_cache import StageCache, StageOutput
from metacloak.purifiers.specs import PURIFIERS, PurifierChain


def import_flat_stage_files(
    plan: AuditPlan, config: AuditConfig, planner: StagePlanner, cache: StageCache
) -> None:
    """Convert the purified images and sample grids of version 0.1.0 to stages.

    Args:
        plan: The stages to look for.
        config: The options from which `plan` was built.
        planner: The planner that built it.
        cache: The stage cache, whose directory also holds the old files.
    """
    if not any(cache.directory.glob("*.png")) or not any(plan.count_uncached_runs(cache)):
        return
    pipeline = planner.make_purifier_pipeline(config.model, config.class_name)
    device = choose_device(config.device)
    model = load_model(config.model, device, dtype=choose_dtype(device, config.precision))
    model_key = model.metadata.fingerprint, device.type, model.dtype

    def read_purified_images(group: GroupPlan, chain: PurifierChain) -> list[Image.Image] | None:
        if not chain:
            return run_uncached_stage(group.purification).images
        if pipeline.get_cache_key_fields(chain):  # its definition has changed
            return None
        digests = [compute_digest(image.load_pixels()) for image in group.subject.training_images]
        key_fields = (
            plan.victim.resampler,
            planner.upscaler,
            chain,
            config.training_seeds[0],
            digests,
        )
        name = compute_digest(*model_key, *key_fields, *PURIFIERS.get_versions(chain))
        paths = [cache.directory / f"purified-{name}-{index}.png" for index in range(len(digests))]
        images = [image for image in map(load_cached_image, paths) if image]
        return images if len(images) == len(paths) else None

    def import_grids(runs: Sequence[VictimRun], images: Sequence[Image.Image]) -> None:
        victim_fields = plan.victim.get_cache_key_fields(trains=bool(images))
        for run in runs:
            name = compute_digest(*model_key, victim_fields, config.class_name, run.seed, *images)
            grid = load_cached_image(cache.directory / f"pictures-{name}.png")
            if grid and run.fine_tuning not in cache:
                metadata = {"side": model.resolution, "device": str(device)}
                cache.save_output(run.fine_tuning, StageOutput([grid], metadata))

    import_grids(plan.baseline_runs, [])
    for chain, *groups in plan.trials.values():
        for group in groups:
            images = read_purified_images(group, chain)
            if images:
                if group.purification not in cache:
                    cache.save_output(group.purification, StageOutput(images, {}))
                import_grids(group.runs, images)
