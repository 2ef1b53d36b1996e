"""The public functions that run a benchmark."""

from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from metacloak.benchmarking.config import BenchConfig, BenchOptions
from metacloak.benchmarking.experiments import list_experiments
from metacloak.benchmarking.grid import read_grid
from metacloak.benchmarking.records import RECORD_DIRECTORY_NAME, STAGE_DIRECTORY_NAME, Bench
from metacloak.errors import InputError
from metacloak.files import StrPath, ensure_writable, remove_partial_files, use_private_output
from metacloak.progress import (
    Operation,
    Progress,
    ProgressCallback,
    ProgressTracker,
    append_result,
    run_to_completion,
)


def bench(
    suite: StrPath,
    output: StrPath,
    *,
    on_progress: ProgressCallback | None = None,
    **options: Unpack[BenchOptions],
) -> Bench:
    """Run a grid of experiments, and write its records, tables and plots.

    Args:
        suite: The name of a built-in suite, or the path of a TOML grid.
        output: The directory for the results and the finished stages, which a repeated call and
            other suites reuse.
        on_progress: Called with each `Progress` event.
        **options: The fields of `BenchConfig`.

    Raises:
        MetaCloakError: If no cell can run. A cell that fails alone is listed in `Bench.failed`.
    """
    return run_to_completion(_run_bench(suite, output, options), on_progress)


def iter_bench(
    suite: StrPath, output: StrPath, **options: Unpack[BenchOptions]
) -> Generator[Progress | Bench]:
    """Yield the `Progress` events of `bench`, and then its `Bench`. Close it to cancel.

    `suite`, `output` and `options` are as for `bench`.
    """
    return append_result(_run_bench(suite, output, options))


def _run_bench(name_or_path: StrPath, output: StrPath, options: BenchOptions) -> Operation[Bench]:
    config, progress = BenchConfig.from_options(options), ProgressTracker()
    suite = read_grid(name_or_path)
    list_experiments(suite.grid, config, miniature=False)  # validates the grid
    output_directory = ensure_writable(Path(output).expanduser())
    suite_directory = output_directory / suite.name
    if (
        any(suite_directory.glob("[!.]*"))
        and not (suite_directory / RECORD_DIRECTORY_NAME).is_dir()
    ):
        raise InputError(
            f"{suite_directory} contains files that `bench` did not write.",
            hint="Choose another `output`.",
        )
    yield progress.report("loading")
    from metacloak.benchmarking.runner import run_suite  # imports torch

    with ExitStack() as stack:
        if not config.dry_run:
            stack.enter_context(
                use_private_output(output_directory, [STAGE_DIRECTORY_NAME, suite.name])
            )
            for directory in suite_directory, output_directory / STAGE_DIRECTORY_NAME:
                remove_partial_files(directory, recursive=True)
        return (yield from run_suite(suite, config, suite_directory, progress))
