"""The command `doctor`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from metacloak.cli.display import format_table, handle_cli_errors, print_escaped
from metacloak.cli.options import JsonFlag, add_config_options, format_parameters_as_flags
from metacloak.doctor.api import diagnose
from metacloak.doctor.results import (
    ESTIMATE_IMAGE_COUNT,
    RUNTIME_OVERHEAD_BYTES,
    Diagnosis,
    ModelStatus,
    PresetEstimate,
    SystemInfo,
)
from metacloak.formatting import format_duration, format_size
from metacloak.protection.config import ProtectConfig


@add_config_options(ProtectConfig, ["device"])
def doctor(
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", description="The model to estimate for. Default: each preset's."
        ),
    ] = None,
    estimate: Annotated[
        bool, typer.Option(description="Estimate each preset's time and memory.")
    ] = True,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Report what this machine can run, and what it lacks. Downloads nothing."""
    with handle_cli_errors("Stopped."):
        print_escaped("Inspecting this machine...", stderr=True)
        diagnosis = diagnose(model, estimate=estimate, **options)
    if as_json:
        print_escaped(json.dumps({"format": 1, **asdict(diagnosis)}, indent=2))
    print_escaped(_format_diagnosis(diagnosis), stderr=as_json)


def _format_diagnosis(diagnosis: Diagnosis) -> str:
    extra_rows = [
        [extra.name, "missing" if extra.missing else "installed", extra.purpose]
        for extra in diagnosis.extras
    ]
    lines = [
        *_format_system(diagnosis.machine),
        "\nModels",
        format_table([_make_model_row(model) for model in diagnosis.models]),
        "\nExtras",
        format_table(extra_rows),
    ]
    if diagnosis.presets:
        lines += [
            f"\nPresets, estimated for {ESTIMATE_IMAGE_COUNT} portraits of 12 MP",
            format_table([_make_preset_row(estimate) for estimate in diagnosis.presets]),
            "  No run was timed: each time is counted work at this device's measured speed.",
            "  Memory is that of the tensors. A preset fits if "
            f"{format_size(RUNTIME_OVERHEAD_BYTES)} more is free.",
        ]
    if diagnosis.advice:
        lines.append("\nWhat to do")
        lines += [f"  - {format_parameters_as_flags(advice)}" for advice in diagnosis.advice]
    return "\n".join(lines)


def _format_system(system: SystemInfo) -> list[str]:
    lines = [f"Device: {system.device} ({system.name}), {system.precision}, torch {system.torch}"]
    if system.device != "cpu":
        lines.append(f"Device memory: {_format_usage(system.free_bytes, system.total_bytes)}")
    return [
        *lines,
        f"Main memory: {_format_usage(system.host_free_bytes, system.host_total_bytes)}",
        f"Disk: {format_size(system.disk_free_bytes)} free at {system.hub_cache}",
    ]


def _format_usage(free_bytes: int, total_bytes: int) -> str:
    return f"{format_size(free_bytes)} free of {format_size(total_bytes)}"


def _make_model_row(model: ModelStatus) -> list[str]:
    size = f"about {format_size(model.download_bytes)}" if model.download_bytes else ""
    return [model.name, model.state, size]


def _make_preset_row(estimate: PresetEstimate) -> list[str]:
    return [
        estimate.preset,
        estimate.model,
        f"about {format_duration(estimate.seconds)}",
        format_size(estimate.peak_memory_bytes),
        "fits" if estimate.fits else "does not fit",
    ]
