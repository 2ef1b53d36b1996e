"""Run one suite: select its subjects and metrics, run the stages, and write the results."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from metacloak.benchmarking.cells import Cell, make_record, plan_cells
from metacloak.benchmarking.config import BenchConfig
from metacloak.benchmarking.datasets import select_subjects
from metacloak.benchmarking.experiments import list_experiments
from metacloak.benchmarking.grid import Suite
from metacloak.benchmarking.metric_selection import select_metrics
from metacloak.benchmarking.notes import list_notes
from metacloak.benchmarking.records import (
    RECORD_DIRECTORY_NAME,
    STAGE_DIRECTORY_NAME,
    Bench,
    Record,
    write_records,
)
from metacloak.cost.model_info import read_model_info
from metacloak.dependencies import import_extra
from metacloak.evaluation.planner import StagePlanner
from metacloak.evaluation.ray_connection import connect_to_ray
from metacloak.evaluation.scheduler import (
    StageExecutor,
    StageFailure,
    StageScheduler,
    find_uncached_stages,
    run_uncached_stage,
)
from metacloak.evaluation.stage_cache import Stage, StageCache
from metacloak.progress import Operation, ProgressTracker
from metacloak.purifiers.specs import DEFAULT_UPSCALER, LANCZOS


def run_suite(
    suite: Suite,
    config: BenchConfig,
    suite_directory: Path,
    progress: ProgressTracker,
) -> Operation[Bench]:
    """Run `suite` as `config` specifies, reporting to `progress`, and write `suite_directory`."""
    for module_name in "matplotlib", "pywt":
        import_extra(module_name, "bench")
    from metacloak.benchmarking.report import remove_tables, write_report  # requires the extra

    model = read_model_info(config.model, needs_unet=True)
    miniature, output_directory = model.miniature, suite_directory.parent
    grid = suite.miniature_grid if miniature else suite.grid
    experiments = list_experiments(grid, config, miniature)
    upscaler = config.upscaler or (LANCZOS if miniature else DEFAULT_UPSCALER)

    yield progress.report("reading")
    subjects, notes = select_subjects(config, output_directory, miniature, model.resolution)
    yield progress.report("metrics")
    metrics = select_metrics(subjects, config.metrics or grid.metrics, miniature)
    notes += metrics.notes + list_notes(experiments, subjects, miniature, grid, upscaler)
    for note in notes:
        yield progress.report(notice=note)

    planner, cells = StagePlanner(config.device, config.precision, upscaler), list[Cell]()
    for subject in subjects:  # in this order, an interrupted run leaves whole subjects
        cells += plan_cells(subject, experiments, grid.seeds, config.seed, metrics, planner)
    cache = StageCache(output_directory / STAGE_DIRECTORY_NAME)
    stages = find_uncached_stages((stage for cell in cells for stage in cell.final_stages), cache)
    estimated_seconds, failures = 0.0, dict[Stage, StageFailure]()
    if stages:
        with _open_executor(config) as executor:
            estimated_seconds = _estimate_seconds(stages, config, planner, executor, progress)
            if not config.dry_run:
                remove_tables(suite_directory)  # an interrupted run must not leave stale ones
                scheduler = StageScheduler(stages, cache, progress, progress_stage="benching")
                notice = f"{len(cells)} cells need {len(stages)} stages that are not in the cache."
                yield progress.report("benching", notice)
                yield from scheduler.run(executor)
                failures = scheduler.failures

    records, table, files = list[Record](), "", list[Path]()
    if not config.dry_run:
        yield progress.finish("tables")
        records = [
            make_record(cell, planner, cache, metrics, failures, miniature) for cell in cells
        ]
        write_records(records, suite_directory / RECORD_DIRECTORY_NAME)
        table, files = write_report(
            records, subjects, grid, notes, config.data or "", suite_directory
        )
    return Bench(
        folder=suite_directory,
        photos={
            subject.name: [image.name for image in subject.training_images] for subject in subjects
        },
        cells=len(cells),
        stages=len(stages),
        estimate=estimated_seconds,
        records=records,
        table=table,
        files=files,
        notes=notes,
    )


def _open_executor(config: BenchConfig) -> AbstractContextManager[StageExecutor | None]:
    return connect_to_ray(config.ray, config.device) if config.ray else nullcontext()


def _estimate_seconds(
    stages: Sequence[Stage],
    config: BenchConfig,
    planner: StagePlanner,
    executor: StageExecutor | None,
    progress: ProgressTracker,
) -> float:
    """Time the device, give `progress` the result, and return the total time of `stages`."""
    measurement = run_uncached_stage(
        planner.plan_device_measurement(config.model), executor
    ).metadata
    worker_count = max(executor.worker_count, 1) if executor else 1
    seconds_per_cost: float = measurement["seconds_per_cost"] / worker_count
    progress.device = f"{worker_count} Ray workers" if executor else measurement["device"]
    progress.seconds_per_cost = seconds_per_cost
    return seconds_per_cost * sum(stage.cost for stage in stages)
