"""The text that `protect` prints when it has finished."""

import os
from collections.abc import Collection

from metacloak.cli.display import format_table, format_warning
from metacloak.formatting import format_count, format_duration, format_size
from metacloak.protection.results import Forecast, Protected, Result


def format_summary(runs: Collection[Result | Forecast]) -> str:
    """Return a section for each of `runs`, followed by each distinct warning."""
    lines = []
    for run in runs:
        lines += _format_result(run) if isinstance(run, Result) else _format_forecast(run)
        lines += [f"Not protected: {entry.path} ({entry.reason})" for entry in run.not_protected]
    warnings = dict.fromkeys(warning for run in runs for warning in run.warnings)
    return "\n".join([*lines, *map(format_warning, warnings)])


def _format_result(result: Result) -> list[str]:
    cloaked = [item for item in result.photos if not (item.done_before or item.reused_from)]
    reused = [item for item in result.photos if item.reused_from]
    unchanged_paths = [item.path for item in result.photos if item.done_before and item.path]
    lines = []
    if cloaked:
        lines += [
            f"Cloaked {format_count(len(cloaked), 'photo')} in {format_duration(result.seconds)}:",
            format_table(map(_format_cloaked_row, cloaked)),
            "PSNR and SSIM compare a photo with its original: higher is less visible.",
        ]
    if result.face_map:
        lines.append(f"Check that every face was found: {result.face_map}")
    if reused:
        lines.append(f"Reused the finished cloak of {format_count(len(reused), 'photo')}:")
        lines.append(format_table([str(item.reused_from), f"-> {item.path}"] for item in reused))
    if unchanged_paths:
        directory = os.path.commonpath(path.absolute().parent for path in unchanged_paths)
        count = format_count(len(unchanged_paths), "photo")
        lines.append(f"Done before, and left unchanged: {count} in {directory}")
    return [*lines, f"Made for {result.describe_config()}."]


def _format_cloaked_row(protected: Protected) -> list[str]:
    row = [str(protected.source), f"-> {protected.path}", *_format_face_cells(protected.faces)]
    distortion = protected.distortion
    if distortion and distortion.psnr is not None:
        row += [f"PSNR {distortion.psnr:.1f} dB", f"SSIM {distortion.ssim:.3f}"]
    return row


def _format_forecast(forecast: Forecast) -> list[str]:
    if not forecast.sources:
        return ["No photo would get a new cloak.", f"For {forecast.describe_config()}."]
    table = format_table(
        [str(source), *_format_face_cells(face_count)]
        for source, face_count in zip(forecast.sources, forecast.faces, strict=True)
    )
    return [
        f"Would cloak {format_count(len(forecast.sources), 'photo')}:",
        table,
        f"Time: about {format_duration(forecast.seconds)} on {forecast.device}",
        f"Memory: {format_size(forecast.peak_memory_bytes)} for the computation, and "
        f"{format_size(forecast.photo_memory_bytes)} for the photos",
        f"For {forecast.describe_config()}.",
    ]


def _format_face_cells(face_count: int | None) -> list[str]:
    return [] if face_count is None else [f"{format_count(face_count, 'face')} found"]
