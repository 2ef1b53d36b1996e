"""Serialize a session to the JSON that the page renders."""

from pathlib import Path

from metacloak import Audit, Check
from metacloak.auditing.config import AuditConfig
from metacloak.auditing.pairing import MIN_IMAGE_COUNT
from metacloak.auditing.results import AuditForecast
from metacloak.config.subject_class import is_person
from metacloak.formatting import STAGE_LABELS, format_duration, format_size
from metacloak.protection.execution import NO_FACE_REASON
from metacloak.protection.job_warnings import MINIATURE_WARNING
from metacloak.web.downloads import describe_model_downloads
from metacloak.web.evaluations import EvaluationKind, build_check_options, list_check_models
from metacloak.web.presets import build_preset_configs
from metacloak.web.runs import collect_declined_reasons
from metacloak.web.session import Session
from metacloak.web.summaries import (
    Summary,
    summarize_audit_result,
    summarize_check_result,
    summarize_outputs,
)
from metacloak.web.task_errors import describe_exception
from metacloak.web.upload_store import LIMITS_TEXT, ImageRole
from metacloak.web.uploads import MAX_FILE_BYTES, get_upload_id
from metacloak.web.worker import Task

JsonObject = dict[str, object]
_NO_FACE_ADVICE = (
    "no face was found, and Instant changes only faces. Choose another preset to protect it."
)


def serialize_session(session: Session) -> JsonObject:
    """Return all that the page shows of `session`."""
    plan = session.make_plan()
    return {
        "limits": {
            "text": LIMITS_TEXT,
            "max_file_bytes": MAX_FILE_BYTES,
            "min_audit_image_count": MIN_IMAGE_COUNT,
        },
        "output_directory": _encode_text(session.output_directory),
        "options": session.options.model_dump(),
        "presets": _serialize_presets(session),
        "images": _serialize_inputs(session),
        "references": [{"id": item.id, "name": item.name} for item in session.uploads.references],
        "unprotected": _list_unprotected(session),
        "duplicates": _list_duplicates(session, "input"),
        "reference_notices": _list_reference_notices(session),
        "plan": {"resumed_count": plan.resumed_count, "restarted_count": plan.restarted_count},
        "needs_estimate": session.needs_estimate,
        "estimate": _serialize_estimate(session),
        "run": _serialize_run(session),
        "results": _serialize_results(session),
        "check": _serialize_check(session),
        "audit": _serialize_audit(session),
    }


def _serialize_presets(session: Session) -> JsonObject:
    configs, errors = build_preset_configs(session.server_options, session.options)
    preset, comparison = session.options.preset, session.comparison
    presets: JsonObject = {
        "models": _encode_text(" and ".join(configs[preset].describe_networks())),
        "errors": {name: describe_exception(error).message for name, error in errors.items()},
        "needs_comparison": session.needs_comparison,
        "is_fixed": session.is_preset_fixed,
        "preselection_reason": session.preselection_reason,
        "durations": {},
    }
    if comparison:
        download_note = comparison.download_notes.get(preset)
        presets |= {
            "image_count": comparison.image_count,
            "durations": {name: format_duration(s) for name, s in comparison.seconds.items()},
            "advice": comparison.describe_alternatives(),
            "download_note": download_note and _encode_text(download_note),
        }
    return presets


def _serialize_inputs(session: Session) -> list[JsonObject]:
    outputs, pending = session.outputs, session.pending_images
    forecasts = session.run_estimate.forecasts if session.run_estimate else []
    declined_ids = session.declined_reasons.keys() | collect_declined_reasons(forecasts).keys()
    face_counts = {
        get_upload_id(source): face_count
        for forecast in forecasts
        for source, face_count in zip(forecast.sources, forecast.faces, strict=True)
        if source and is_person(forecast.class_name)
    }
    entries = []
    for image in session.uploads.inputs:
        entry: JsonObject = {
            "id": image.id,
            "name": image.name,
            "face_count": face_counts.get(image.id),
            "is_pending": image in pending,
            "is_declined": image.id in declined_ids,
            "output": None,
        }
        if output := outputs.get(image.id):
            protected = output.image
            entry["output"] = {
                "name": output.path.name,
                "key": _encode_text(Path(output.path.parent.name, output.path.name)),
                "size": protected.size,
                "psnr": protected.distortion and protected.distortion.psnr,
                "face_count": protected.faces if is_person(output.run.options.class_name) else None,
                "face_boxes": protected.face_boxes,
                "is_missing": not output.path.exists(),
            }
        entries.append(entry)
    return entries


def _list_unprotected(session: Session) -> list[str]:
    """Return a message for each rejected file, and for each input that a run declined."""
    outputs, reasons = session.outputs, session.declined_reasons
    messages = [item.message for item in session.uploads.rejections if item.role == "input"]
    for image in session.uploads.inputs:
        if image.id in reasons and image.id not in outputs:
            reason = _NO_FACE_ADVICE if reasons[image.id] == NO_FACE_REASON else reasons[image.id]
            messages.append(_format_message(f"{image.name}: {reason}", session))
    return messages


def _list_duplicates(session: Session, role: ImageRole) -> list[str]:
    duplicates = [item for item in session.uploads.duplicates if item.role == role]
    messages = [
        f"{item.name} is the same file as {item.original.name}, so only that one is used."
        for item in duplicates
        if item.name != item.original.name
    ]
    repeated_names = [item.name for item in duplicates if item.name == item.original.name]
    if repeated_names:
        messages.append(f"Added more than once, and used once: {', '.join(repeated_names)}.")
    return messages


def _list_reference_notices(session: Session) -> list[str]:
    messages = [item.message for item in session.uploads.rejections if item.role == "reference"]
    return messages + _list_duplicates(session, "reference")


def _serialize_estimate(session: Session) -> JsonObject | None:
    task, estimate = session.estimate_task, session.run_estimate
    if task is None:
        return None
    if estimate is None:
        return _serialize_task(task, session)
    warnings = [warning for forecast in estimate.forecasts for warning in forecast.warnings]
    return _serialize_task(task, session) | {
        "warnings": _format_messages(warnings, session),
        "seconds": sum(estimate.batch_seconds),
        "duration": format_duration(sum(estimate.batch_seconds)),
        "device": estimate.forecasts[0].device,
        "image_count": sum(len(forecast.sources) for forecast in estimate.forecasts),
    }


def _serialize_run(session: Session) -> JsonObject | None:
    run, unfinished_runs = session.current_run, session.unfinished_runs
    if run is None:
        return None
    queued_seconds = sum(queued.estimated_seconds or 0 for queued in unfinished_runs[1:])
    return _serialize_task(run.task, session, queued_seconds) | {
        "notices": _format_messages(run.task.notices, session),
        "batch_sizes": [item.pending_count for item in unfinished_runs],
        "has_written": run.task.has_written,
    }


def _serialize_results(session: Session) -> JsonObject | None:
    outputs = list(session.outputs.values())
    if not outputs:
        return None
    results = [run.result for run in dict.fromkeys(output.run for output in outputs) if run.result]
    # The summary has the warning about the miniature.
    warnings = [text for result in results for text in result.warnings if text != MINIATURE_WARNING]
    warnings += [
        f"Not protected: {item.path} ({item.reason})"
        for result in results
        for item in result.not_protected
        if item.path.is_relative_to(session.output_directory)
        and not item.path.is_relative_to(session.private_directory)
        and item.path.exists()
    ]
    summary, audit = summarize_outputs(outputs), session.find_finished_evaluation("audit")
    if audit and audit.inputs.protected_paths == session.evaluation_inputs.protected_paths:
        summary = _summarize_evaluation(audit.task.result.value, session)
    return {
        "summary": _serialize_summary(summary._replace(details=[], warnings=warnings), session),
        "directories": sorted({_encode_text(output.path.parent) for output in outputs}),
        "face_maps": [result.face_map.name for result in results if result.face_map],
    }


def _serialize_check(session: Session) -> JsonObject:
    options = build_check_options(session.server_options, session.evaluation_inputs)
    download_note = describe_model_downloads(list_check_models(options))
    return _serialize_evaluation("check", session) | {
        "download_note": download_note and _encode_text(download_note),
        "tests_faces": is_person(options["class_name"]),
    }


def _serialize_audit(session: Session) -> JsonObject:
    dry_run, estimate = session.audit_estimate, None
    if dry_run and dry_run.inputs == session.evaluation_inputs:
        estimate, forecast = _serialize_task(dry_run.task, session), dry_run.task.result.value
        if isinstance(forecast, AuditForecast):
            estimate |= {
                "duration": format_duration(forecast.seconds),
                "device": forecast.device,
                "download_size": forecast.download_bytes and format_size(forecast.download_bytes),
            }
    return _serialize_evaluation("audit", session) | {
        "model": _encode_text(AuditConfig.from_options(session.audit_options).model),
        "estimate": estimate,
    }


def _serialize_evaluation(kind: EvaluationKind, session: Session) -> JsonObject:
    """Return the last task of `kind`, and the last result, which may be of earlier inputs."""
    evaluations, finished = session.evaluations[kind], session.find_finished_evaluation(kind)
    result = None
    if finished:
        summary = _summarize_evaluation(finished.task.result.value, session)
        result = {
            "summary": _serialize_summary(summary, session),
            "image_count": len(finished.inputs.protected_paths),
            "is_current": finished.inputs == session.evaluation_inputs,
        }
    task = _serialize_task(evaluations[-1].task, session) if evaluations else None
    return {"task": task, "result": result}


def _summarize_evaluation(result: object, session: Session) -> Summary:
    if isinstance(result, Check):
        return summarize_check_result(result, list(session.outputs.values()))
    assert isinstance(result, Audit)
    return summarize_audit_result(result)


def _serialize_summary(summary: Summary, session: Session) -> JsonObject:
    return {
        "headline": _format_message(summary.headline, session),
        "next_step": summary.next_step,
        "advice": summary.advice,
        "details": [_format_message(text, session) for text in summary.details],
        "warnings": _format_messages(list(summary.warnings), session),
    }


def _serialize_task(task: Task, session: Session, queued_seconds: float = 0) -> JsonObject:
    """`queued_seconds` is the estimated time of the tasks that follow `task`."""
    event, error = task.progress, task.result.error
    time_left = None
    if event and event.seconds_left:
        time_left = format_duration(event.seconds_left + queued_seconds)
    return {
        "status": task.result.status,
        "is_cancelling": task.is_cancel_requested,
        "error": error
        and {"message": _format_message(error.message, session), "advice": error.advice},
        "stage": STAGE_LABELS[event.stage] if event else "Starting",
        "is_finishing": bool(event and task.is_writing and event.fraction >= 1),
        "fraction": event.fraction if event else 0,
        "time_left": time_left,
        "download": task.download and task.download._asdict(),
    }


def _format_messages(messages: list[str], session: Session) -> list[str]:
    return list(dict.fromkeys(_format_message(message, session) for message in messages))


def _format_message(message: str, session: Session) -> str:
    """Return `message` with the browser's name in place of the path of each private copy."""
    for image in session.uploads.images:
        message = message.replace(str(image.path), image.name)
    return _encode_text(message)


def _encode_text(text: Path | str) -> str:
    """Replace the surrogates of an undecodable path, which JSON cannot encode."""
    return str(text).encode(errors="replace").decode()
