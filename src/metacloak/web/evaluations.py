"""The page's `check` and `audit`. The functions that take `on_progress` run in the worker."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import metacloak
from metacloak import Audit, Check
from metacloak.auditing.api import estimate_audit
from metacloak.auditing.config import AuditConfig, AuditOptions
from metacloak.auditing.report import REPORT_FILENAME as AUDIT_REPORT_FILENAME
from metacloak.auditing.results import AuditForecast
from metacloak.checking.config import CheckConfig, CheckOptions
from metacloak.checking.report import REPORT_FILENAME as CHECK_REPORT_FILENAME
from metacloak.config.subject_class import is_person
from metacloak.metrics.specs import get_verdict_metrics
from metacloak.progress import Progress, ProgressCallback
from metacloak.protection.config import ProtectOptions
from metacloak.web.presets import is_offline
from metacloak.web.worker import Task

EvaluationKind = Literal["check", "audit"]
_NON_PERSON_CLASS_NAME = "subject"


class EvaluationInputs(NamedTuple):
    """All that the page's user can change about a check or an audit."""

    original_paths: list[Path]
    protected_paths: list[Path]
    reference_paths: list[Path]
    class_name: str


@dataclass(frozen=True)
class Evaluation:
    """One check or audit, or the dry run of an audit, which writes no report."""

    task: Task
    inputs: EvaluationInputs
    report_path: Path | None = None


def build_check_options(server_options: ProtectOptions, inputs: EvaluationInputs) -> CheckOptions:
    """Return the keywords of `check` for `inputs`, with the models in `server_options`.

    An offline server without face models tests no faces, as for a subject that is not a person.
    """
    model = server_options.get("model")
    detector = server_options.get("face_detector")
    options = CheckOptions(
        class_name=inputs.class_name,
        device=server_options.get("device", "auto"),
        vae=server_options.get("vae") or (model if isinstance(model, str) else None),
        face_model=server_options.get("face_model"),
        face_detector=None if detector == "haar" else detector,  # haar finds no landmarks
    )
    if is_offline(server_options) and not (options["face_model"] and options["face_detector"]):
        options["class_name"] = _NON_PERSON_CLASS_NAME
    if is_person(options["class_name"]):
        options["reference"] = inputs.reference_paths or None
    return options


def list_check_models(options: CheckOptions) -> list[str]:
    """Return the names of the models that `check` loads for `options`."""
    config = CheckConfig.from_options(options)
    if is_person(config.class_name):
        return [config.vae, config.face_model, config.face_detector]
    return [config.vae]


def run_check(
    inputs: EvaluationInputs,
    options: CheckOptions,
    directory: Path,
    report_path: Path,
    on_progress: ProgressCallback,
) -> Check:
    """Call `check`, and copy its report.

    Args:
        inputs: The images.
        options: The keywords of `check`.
        directory: The output directory. The next check reuses its stages.
        report_path: Where the report is kept.
        on_progress: Called with each event.
    """
    paths = inputs.original_paths, inputs.protected_paths
    result = metacloak.check(*paths, directory, on_progress=on_progress, **options)
    _copy_report(directory / CHECK_REPORT_FILENAME, report_path)
    return result


def run_audit(
    inputs: EvaluationInputs,
    options: AuditOptions,
    directory: Path,
    report_path: Path,
    on_progress: ProgressCallback,
) -> Audit:
    """Call `audit`, and copy its report.

    Args:
        inputs: The images and the class name.
        options: The server's keywords of `audit`.
        directory: The output directory. The next audit reuses its stages.
        report_path: Where the report is kept.
        on_progress: Called with each event.
    """
    paths = inputs.original_paths, inputs.protected_paths
    options = _extend_audit_options(inputs, options)
    result = metacloak.audit(*paths, directory, on_progress=on_progress, **options)
    _copy_report(directory / AUDIT_REPORT_FILENAME, report_path)
    return result


def run_audit_estimate(
    inputs: EvaluationInputs, options: AuditOptions, directory: Path, on_progress: ProgressCallback
) -> AuditForecast:
    """Return the cost of `run_audit` for `inputs`, `options`, `directory` and `on_progress`."""
    on_progress(Progress("reading"))
    options = _extend_audit_options(inputs, options)
    return estimate_audit(inputs.original_paths, inputs.protected_paths, directory, **options)


def _extend_audit_options(inputs: EvaluationInputs, options: AuditOptions) -> AuditOptions:
    """Select only the metrics that decide the verdict: the others download gigabytes."""
    from metacloak.cost.model_info import read_model_info  # imports torch

    model = read_model_info(AuditConfig.from_options(options).model, needs_unet=True)
    return options | AuditOptions(
        class_name=inputs.class_name,
        reference=inputs.reference_paths or None,
        metrics=get_verdict_metrics(inputs.class_name, model.miniature),
    )


def _copy_report(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    shutil.copy(source, target)
