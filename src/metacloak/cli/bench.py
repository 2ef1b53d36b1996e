"""The command `bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import metacloak
from metacloak.benchmarking.config import BenchConfig
from metacloak.benchmarking.grid import SUITES
from metacloak.cli.display import handle_cli_errors, print_escaped
from metacloak.cli.options import add_config_options


class BenchCommand(TyperCommand):
    """Accepts `--ray` without a value, which Typer's options do not support."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        arguments = list(args)
        for index, argument in enumerate(args):
            if argument == "--ray" and not _starts_with_address(args[index + 1 :]):
                arguments[index] = "--ray=local"
        return super().parse_args(ctx, arguments)


def _starts_with_address(arguments: list[str]) -> bool:
    """Return whether the first of `arguments` exists, and is neither a flag nor a suite."""
    if not arguments:
        return False
    first = arguments[0]
    return not (first.startswith("-") or first in SUITES or first.endswith(".toml"))


@add_config_options(BenchConfig)
def bench(
    suite: Annotated[
        str, typer.Argument(metavar="SUITE", description=f"{', '.join(SUITES)}, or a TOML file.")
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="DIR", description="The directory for stages and tables."
        ),
    ],
    **options: Any,
) -> None:
    """Reproduce one of the paper's tables or figures, or run a grid of your own."""
    with handle_cli_errors(
        "Stopped. The same command resumes from the finished stages."
    ) as display:
        result = metacloak.bench(suite, output, on_progress=display.show, **options)
    if options.get("dry_run"):
        if options.get("data"):
            for subject_name, image_names in result.photos.items():
                print_escaped(f"Training images of {subject_name}: {', '.join(image_names)}")
        print_escaped(result.format_estimate())
        return
    print_escaped(result.table)
    print_escaped(f"Tables, plots and a record for each cell are in {result.folder}.", stderr=True)
    for record in result.failed:
        print_escaped(f"Failed: {record.label} on {record.subject}. {record.error}", stderr=True)
    if result.failed:
        print_escaped("The record of each failed cell has its traceback.", stderr=True)
        raise typer.Exit(1)
