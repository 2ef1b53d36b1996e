"""The commands `audit`, `score` and `demo`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import metacloak
from metacloak import Audit, AuditForecast, Rating
from metacloak.auditing.config import AuditConfig, ScoreConfig
from metacloak.auditing.report import REPORT_FILENAME
from metacloak.auditing.summary import format_audit, format_rating
from metacloak.cli.display import format_warning, handle_cli_errors, print_escaped
from metacloak.cli.options import JsonFlag, add_config_options, format_parameters_as_flags
from metacloak.formatting import format_duration, format_size

_INTERRUPTED_MESSAGE = "Stopped. The same command resumes from the finished stages."


@add_config_options(AuditConfig)
def audit(
    clean: Annotated[
        Path, typer.Argument(metavar="CLEAN", description="The directory of originals.")
    ],
    protected: Annotated[
        Path,
        typer.Argument(metavar="PROTECTED", description="The directory of their protected copies."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", description="The report's directory."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", description="Only estimate the time; needs no -o.")
    ] = False,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Fine-tune a model as an attacker would, and report whether the protection worked."""
    if dry_run:
        with handle_cli_errors("Stopped."):
            forecast = metacloak.audit(clean, protected, output, dry_run=True, **options)
        _print_result(forecast, _format_forecast(forecast), as_json)
        return
    if output is None:
        raise typer.BadParameter("an output directory is required.", param_hint="'--output' / '-o'")
    with handle_cli_errors(_INTERRUPTED_MESSAGE) as display:
        result = metacloak.audit(clean, protected, output, on_progress=display.show, **options)
    _print_result(result, _format_audit_output(result, output), as_json)


@add_config_options(ScoreConfig)
def score(
    generated: Annotated[
        list[Path],
        typer.Argument(metavar="GENERATED...", description="Images, or directories of them."),
    ],
    reference: Annotated[Path, typer.Option(metavar="DIR", description="Photos of the subject.")],
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Score images that were generated elsewhere, such as on a hosted service."""
    with handle_cli_errors("Stopped."):
        rating = metacloak.score(generated, reference, **options)
    _print_result(rating, format_rating(rating), as_json)


@add_config_options(AuditConfig, ["device"])
def demo(
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            description="The directory for the photos and the report.",
        ),
    ] = Path("metacloak-demo"),
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Protect a sample subject and audit it, on a toy model, offline."""
    with handle_cli_errors(_INTERRUPTED_MESSAGE) as display:
        result = metacloak.demo(output, on_progress=display.show, **options)
    _print_result(result, _format_audit_output(result, output), as_json)


def _print_result(result: Audit | AuditForecast | Rating, summary: str, as_json: bool) -> None:
    if as_json:
        print_escaped(result.to_json())
    warnings = (format_warning(warning) for warning in result.warnings)
    print_escaped("\n".join([summary, *warnings]), stderr=as_json)


def _format_audit_output(result: Audit, output_directory: Path) -> str:
    return (
        f"{format_parameters_as_flags(format_audit(result))}\n"
        f"Open {output_directory / REPORT_FILENAME}. It holds the originals, so do not share it."
    )


def _format_forecast(forecast: AuditForecast) -> str:
    lines = [
        f"Trainings to run: {forecast.training_count}, of {forecast.recipe.steps} steps each "
        f"({forecast.victim} on {forecast.model}).",
        f"This would take about {format_duration(forecast.seconds)} on {forecast.device}, plus the "
        "time to load the model and the metrics.",
    ]
    if forecast.download_bytes:
        lines.append(
            f"The model would be downloaded: about {format_size(forecast.download_bytes)}."
        )
    return "\n".join(lines)
