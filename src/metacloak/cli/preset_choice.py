"""Before a long run, list each preset's time and, in a terminal, ask which one to run."""

import sys

import typer

from metacloak.advice import (
    NOTEBOOK_ADVICE,
    PRESET_SUMMARIES,
    estimate_preset_seconds,
    estimate_seconds,
    is_impractical,
    recommend_preset,
)
from metacloak.cli.display import ProgressDisplay, format_table, print_escaped
from metacloak.cli.options import format_parameters_as_flags
from metacloak.config.methods import DEFAULT_METHOD
from metacloak.errors import InputError
from metacloak.formatting import format_duration
from metacloak.protection.config import CloakConfig, ProtectConfig, ProtectOptions

_MODEL_OPTIONS = "model", "vae", "steps", "settings"


def advise_on_preset(
    options: ProtectOptions, image_count: int, display: ProgressDisplay, may_prompt: bool
) -> str | None:
    """Print the alternatives to a slow run, and return the preset that the user chose, if any.

    Args:
        options: The keywords of the run.
        image_count: The number of images that need a new cloak.
        display: Its bar is shown while the device is timed, and is closed before any output.
        may_prompt: Ask for a preset, if there is a terminal and `options` are the usual ones.
    """
    config = ProtectConfig.from_options(options).cloak
    if not is_impractical(config, image_count):
        return None
    preset_seconds = estimate_preset_seconds(image_count, config.device)
    display.close()
    print_escaped(_format_alternatives(config, image_count, preset_seconds), stderr=True)
    is_customized = config.method != DEFAULT_METHOD or any(map(options.get, _MODEL_OPTIONS))
    if not may_prompt or is_customized or not is_interactive():
        return None
    while True:
        answer = typer.prompt("Which preset?", default=recommend_preset(preset_seconds), err=True)
        preset: str = answer.strip().lower()
        try:
            ProtectConfig.from_options(options | {"preset": preset})
        except InputError as error:
            print_escaped(format_parameters_as_flags(str(error)), stderr=True)
        else:
            return preset


def is_interactive() -> bool:
    """Return whether a user can see and answer a prompt."""
    return sys.stdin.isatty() and sys.stderr.isatty()


def _format_alternatives(
    config: CloakConfig, image_count: int, preset_seconds: dict[str, float]
) -> str:
    duration = format_duration(estimate_seconds(config, image_count))
    table = format_table(
        [f"--preset {name}", format_duration(seconds), PRESET_SUMMARIES[name]]
        for name, seconds in preset_seconds.items()
    )
    heading = f"This run would take about {duration} on this machine. For the same photos:"
    return "\n".join([heading, table, NOTEBOOK_ADVICE])
