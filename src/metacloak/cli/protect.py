"""The command `protect`."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Unpack

import typer

import metacloak
from metacloak import Forecast, Result
from metacloak.cli.display import ProgressDisplay, handle_cli_errors, print_escaped
from metacloak.cli.options import JsonFlag, add_config_options
from metacloak.cli.preset_choice import advise_on_preset
from metacloak.cli.protect_json import format_json
from metacloak.cli.protect_summary import format_summary
from metacloak.formatting import format_count
from metacloak.progress import run_to_completion
from metacloak.protection.config import ProtectConfig, ProtectOptions
from metacloak.protection.execution import run_jobs
from metacloak.protection.planning import (
    UNNAMED_SUBJECT,
    OutputDirectories,
    plan_single_subject,
    plan_subjects,
)
from metacloak.protection.run_progress import RunProgress


@add_config_options(ProtectConfig)
def protect(
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT...", description="Photos of one subject, or their directory."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", description="Where the protected photos go."),
    ] = None,
    subjects: Annotated[
        bool,
        typer.Option(
            "--subjects",
            description="Protect several people: each input directory, or each subdirectory of a "
            "single one, holds the photos of one.",
        ),
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", description="Only estimate the time and memory. Needs no -o."),
    ] = False,
    as_json: JsonFlag = False,
    **options: Unpack[ProtectOptions],
) -> None:
    """Write a cloaked copy of each photo. The originals are never changed."""
    runs: Mapping[str, Result | Forecast]
    if dry_run:
        with handle_cli_errors("Stopped.") as display:
            runs = _estimate_runs(inputs, output, options, subjects, display)
    elif output:
        protection = _InteractiveProtection(inputs, output, subjects)
        with handle_cli_errors(protection.format_interrupt_message) as display:
            runs = protection.run(options, display)
    else:
        raise typer.BadParameter("an output directory is required.", param_hint="'--output' / '-o'")
    if as_json:
        print_escaped(format_json(runs))
    print_escaped(format_summary(runs.values()), stderr=as_json)
    if not any(isinstance(run, Forecast) or run.photos for run in runs.values()):
        raise typer.Exit(1)


def _estimate_runs(
    inputs: list[Path],
    output: Path | None,
    options: ProtectOptions,
    subjects: bool,
    display: ProgressDisplay,
) -> dict[str, Forecast]:
    if subjects:
        forecasts = metacloak.dry_run_subjects(inputs, output, **options)
    else:
        forecasts = {UNNAMED_SUBJECT: metacloak.dry_run(inputs, output, **options)}
    image_count = sum(len(forecast.sources) for forecast in forecasts.values())
    advise_on_preset(options, image_count, display, may_prompt=False)
    return forecasts


class _InteractiveProtection:
    """A run that offers faster presets between validating its inputs and downloading a model."""

    def __init__(self, inputs: list[Path], output: Path, subjects: bool) -> None:
        self._inputs, self._output = inputs, output
        self._plan_jobs = plan_subjects if subjects else plan_single_subject
        self._directories: OutputDirectories = {}

    def run(self, options: ProtectOptions, display: ProgressDisplay) -> dict[str, Result]:
        """Protect the inputs with `options`, and show the progress on `display`."""
        start_time, progress = time.monotonic(), RunProgress()
        config = ProtectConfig.from_options(options)
        planning = self._plan_jobs(self._inputs, self._output, config, progress)
        self._directories = run_to_completion(planning, display.show)
        image_count = sum(len(item.items_to_cloak) for item in self._directories.values())
        if image_count:
            preset = advise_on_preset(options, image_count, display, "preset" not in options)
            if preset and preset != config.preset:
                return self.run(options | {"preset": preset}, display)
        return run_to_completion(run_jobs(self._directories, start_time, progress), display.show)

    def format_interrupt_message(self) -> str:
        """Return what the run has finished so far, and how to resume it."""
        directories = self._directories.values()
        finished_count = sum(directory.count_finished_outputs() for directory in directories)
        total = format_count(sum(len(directory.job.items) for directory in directories), "photo")
        status = "No new photo was written."
        if finished_count:
            status = f"Protected so far: {finished_count} of {total}, in {self._output}."
        return f"Stopped. {status} Run the same command to resume."
