"""The command `check`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import metacloak
from metacloak.checking.config import CheckConfig
from metacloak.checking.report import REPORT_FILENAME
from metacloak.cli.display import format_warning, handle_cli_errors, print_escaped
from metacloak.cli.options import JsonFlag, add_config_options, format_parameters_as_flags


@add_config_options(CheckConfig)
def check(
    clean: Annotated[
        Path, typer.Argument(metavar="CLEAN", description="An original, or a directory of them.")
    ],
    protected: Annotated[
        Path,
        typer.Argument(
            metavar="PROTECTED",
            description="A protected photo or a downloaded copy, or a directory of them.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", description="Where the report goes.")
    ],
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Show what a cloak changes and how much survives an upload, without training."""
    with handle_cli_errors("Stopped. Run the same command to resume.") as display:
        result = metacloak.check(clean, protected, output, on_progress=display.show, **options)
    if as_json:
        print_escaped(result.to_json())
    lines = [
        *map(format_parameters_as_flags, result.list_sentences()),
        *(format_warning(warning) for warning in result.warnings),
        f"Open {output / REPORT_FILENAME}. It holds the originals, so do not share it.",
    ]
    print_escaped("\n".join(lines), stderr=as_json)
