"""The output of `protect --json`. Every field name is a public JSON key."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import SerializeAsAny

from metacloak.config.base import FrozenModel, VersionedModel
from metacloak.config.settings import Settings
from metacloak.protection.planning import UNNAMED_SUBJECT
from metacloak.protection.results import Forecast, Protected, Result


class _SkippedJson(FrozenModel):
    path: str
    reason: str


class _ImageJson(FrozenModel):
    input: str | None
    output: str | None
    width: int
    height: int
    faces: int | None
    done_before: bool
    reused_from: str | None
    psnr: float | None
    ssim: float | None


class _RunJson(VersionedModel):
    not_protected: list[_SkippedJson]
    model: str
    resolution: int
    method: str
    preset: str
    settings: Settings
    class_name: str
    device: str
    seconds: float
    warnings: list[str]


class _ResultJson(_RunJson):
    photos: list[_ImageJson]
    face_map: str | None


class _ForecastJson(_RunJson):
    flops: int
    peak_memory_bytes: int
    photo_memory_bytes: int
    faces: list[int | None]


class _SubjectsJson(VersionedModel):
    subjects: dict[str, SerializeAsAny[_RunJson]]


def format_json(runs: Mapping[str, Result | Forecast]) -> str:
    """Return `runs` as JSON. Named subjects are nested under `subjects`."""
    models = {name: _convert_run(run) for name, run in runs.items()}
    if UNNAMED_SUBJECT in models:
        return models[UNNAMED_SUBJECT].to_json()
    return _SubjectsJson(subjects=models).to_json()


def _convert_run(run: Result | Forecast) -> _RunJson:
    values = dict(vars(run))
    values["seconds"] = round(run.seconds, 1)
    values["not_protected"] = [
        _SkippedJson(path=str(entry.path), reason=entry.reason) for entry in run.not_protected
    ]
    if isinstance(run, Forecast):
        return _ForecastJson.model_validate(values, extra="ignore")
    values["photos"] = [_convert_image(protected) for protected in run.photos]
    values["face_map"] = _convert_path(run.face_map)
    return _ResultJson.model_validate(values, extra="ignore")


def _convert_image(protected: Protected) -> _ImageJson:
    distortion = protected.distortion
    return _ImageJson(
        input=_convert_path(protected.source),
        output=_convert_path(protected.path),
        width=protected.size[0],
        height=protected.size[1],
        faces=protected.faces,
        done_before=protected.done_before,
        reused_from=_convert_path(protected.reused_from),
        psnr=distortion.psnr if distortion else None,
        ssim=distortion.ssim if distortion else None,
    )


def _convert_path(path: Path | None) -> str | None:
    return None if path is None else str(path)
