"""The `metacloak` command."""

import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

import metacloak
from metacloak.cli.audit import audit, demo, score
from metacloak.cli.bench import BenchCommand, bench
from metacloak.cli.check import check
from metacloak.cli.display import handle_cli_errors, show_log_records
from metacloak.cli.doctor import doctor
from metacloak.cli.help_groups import GroupedHelpCommand
from metacloak.cli.protect import protect
from metacloak.cli.serve import serve
from metacloak.plugins import load_plugin

app = typer.Typer(
    description=metacloak.__doc__,
    epilog="To start: metacloak protect my-photos -o protected",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _apply_global_options(
    context: typer.Context,
    show_version: Annotated[
        bool, typer.Option("--version", description="Show the version.")
    ] = False,
    verbose: Annotated[
        bool,
        typer.Option("--verbose", "-v", description="Print a log, and the traceback of any error."),
    ] = False,
    plugins: Annotated[
        list[Path] | None,
        typer.Option(
            "--plugin",
            metavar="FILE.py",
            description="For research: first run this file, which registers your own components.",
        ),
    ] = None,
) -> None:
    # Torch then asks Linux for huge pages, which takes a third off an encoder gradient on a CPU.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if show_version:
        typer.echo(version("metacloak"))
        raise typer.Exit
    if verbose:
        context.with_resource(show_log_records())
    for plugin in plugins or []:
        with handle_cli_errors("Stopped."):
            load_plugin(plugin)


class _GroupedBenchCommand(GroupedHelpCommand, BenchCommand):
    """Parses `--ray` without a value, and groups its options."""


def _add_command(
    command: Callable[..., None],
    summary: str,
    *,
    has_arguments: bool = False,
    command_class: type[GroupedHelpCommand] = GroupedHelpCommand,
) -> None:
    app.command(cls=command_class, summary=summary, no_args_is_help=has_arguments)(command)


_add_command(protect, "Write a cloaked copy of each photo.", has_arguments=True)
_add_command(check, "Show what a cloak changed, and what survives an upload.", has_arguments=True)
_add_command(serve, "Protect photos on a page in your browser.")
_add_command(doctor, "Report what this machine can run.")
_add_command(demo, "Try it offline, on a sample and a toy model.")
_add_command(audit, "Test a cloak by training a model as an attacker would.", has_arguments=True)
_add_command(score, "For research: score images generated elsewhere.", has_arguments=True)
_add_command(
    bench,
    "For research: compare methods, or reproduce the paper.",
    has_arguments=True,
    command_class=_GroupedBenchCommand,
)
