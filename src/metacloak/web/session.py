"""The images, options and tasks of one subject. The server holds them, so a reload loses none."""

import secrets
import time
from collections.abc import AsyncIterable
from functools import partial
from pathlib import Path
from typing import Literal

from metacloak import InputError
from metacloak.auditing.config import AuditOptions
from metacloak.doctor import ESTIMATE_IMAGE_COUNT
from metacloak.files import make_unique_name
from metacloak.protection.config import ProtectOptions
from metacloak.web.batches import Batch, hash_options, run_batch
from metacloak.web.estimates import PresetComparison, RunEstimate, compare_presets, estimate_batches
from metacloak.web.evaluations import (
    Evaluation,
    EvaluationInputs,
    EvaluationKind,
    build_check_options,
    run_audit,
    run_audit_estimate,
    run_check,
)
from metacloak.web.planning import BatchPlan, plan_batches
from metacloak.web.presets import build_cloak_config, build_preset_configs, merge_options
from metacloak.web.runs import Output, ProtectionRun, collect_declined_reasons, collect_outputs
from metacloak.web.session_options import SessionOptions
from metacloak.web.temp_directory import remove_directory
from metacloak.web.upload_store import ImageRole, UploadStore
from metacloak.web.uploads import UploadedImage
from metacloak.web.worker import Task, Worker


class Session:
    """Used only from the event loop. An action that is not possible now raises `InputError`."""

    def __init__(
        self,
        private_directory: Path,
        output_directory: Path,
        worker: Worker,
        server_options: ProtectOptions,
        audit_options: AuditOptions,
    ) -> None:
        """Create an empty session.

        Args:
            private_directory: Holds the originals and the reports, in subdirectories.
            output_directory: Protected images are written under it. Nothing in it is deleted.
            worker: Runs the tasks.
            server_options: The keywords of `protect` that the page does not set.
            audit_options: The keywords of `audit` that the page does not set.
        """
        self.private_directory, self.output_directory = private_directory, output_directory
        self.server_options, self.audit_options = server_options, audit_options
        self.options = SessionOptions()
        self.is_preset_fixed = False  # by the user or by a run
        self.preselection_reason: Literal["time", "checkpoint"] | None = None
        self.estimate_task: Task | None = None
        self.comparison_task: Task | None = None
        self.comparison: PresetComparison | None = None  # the last one that finished
        self.needs_comparison = True
        self._worker = worker
        self._reset_subject()

    def _reset_subject(self) -> None:
        self.uploads = UploadStore(self.private_directory / "originals")
        self.evaluations: dict[EvaluationKind, list[Evaluation]] = {"check": [], "audit": []}
        self.audit_estimate: Evaluation | None = None
        self._runs: list[ProtectionRun] = []
        self._started_runs: list[ProtectionRun] = []  # until the images or the options change
        self._run_directories: dict[str, Path] = {}  # by options digest

    @property
    def face_map_directory(self) -> Path:
        return self.private_directory / "face-maps"

    @property
    def outputs(self) -> dict[str, Output]:
        """By upload id: the output for the current options, or else the most recent one."""
        outputs = collect_outputs([*self._runs, *self._matching_runs])
        return {image.id: outputs[image.id] for image in self.uploads.inputs if image.id in outputs}

    @property
    def declined_reasons(self) -> dict[str, str]:
        """By upload id: why a run with the current options wrote no output."""
        return collect_declined_reasons(run.result for run in self._matching_runs)

    @property
    def pending_images(self) -> list[UploadedImage]:
        """The inputs that no run with the current options has protected or declined."""
        processed_ids = collect_outputs(self._matching_runs).keys() | self.declined_reasons.keys()
        return [image for image in self.uploads.inputs if image.id not in processed_ids]

    @property
    def unfinished_runs(self) -> list[ProtectionRun]:
        """The runs of the last start that are not done, in order of execution."""
        return [run for run in self._started_runs if run.task.result.status != "done"]

    @property
    def current_run(self) -> ProtectionRun | None:
        return next(iter(self.unfinished_runs or self._started_runs[-1:]), None)

    @property
    def run_estimate(self) -> RunEstimate | None:
        value = self.estimate_task and self.estimate_task.result.value
        return value if isinstance(value, RunEstimate) else None

    @property
    def needs_estimate(self) -> bool:
        """Whether `advance_estimate` has work. After a failed run, it would fail the same way."""
        run = self.current_run
        if run and run.task.result.status in ("running", "failed"):
            return False
        return self.needs_comparison or bool(self.pending_images and not self.estimate_task)

    @property
    def evaluation_inputs(self) -> EvaluationInputs:
        """The existing outputs with their originals, and the references."""
        outputs = {key: output for key, output in self.outputs.items() if output.path.exists()}
        options = next((output.run.options for output in outputs.values()), self.options)
        return EvaluationInputs(
            [image.path for image in self.uploads.inputs if image.id in outputs],
            [output.path for output in outputs.values()],
            [image.path for image in self.uploads.references],
            options.class_name,
        )

    def find_finished_evaluation(self, kind: EvaluationKind) -> Evaluation | None:
        """Return the last evaluation of `kind` that is done."""
        evaluations = reversed(self.evaluations[kind])
        return next((item for item in evaluations if item.task.result.status == "done"), None)

    async def add_file(self, role: ImageRole, name: str, chunks: AsyncIterable[bytes]) -> None:
        """Add the file `name` with the content `chunks` in `role`, or record why not."""
        image = await self.uploads.receive_file(role, name, chunks)
        if image is None:
            return
        is_added = self.uploads.add_image(role, image, is_locked=self._is_protecting)
        if is_added and role == "input":
            self._invalidate_plan()

    def remove_image(self, image_id: str) -> None:
        """Delete the copy of an input or a reference. An unknown `image_id` is ignored."""
        self._require_idle()
        image = self.uploads.find_image(image_id)
        if image in self.uploads.inputs:
            self._invalidate_plan()
        if image:
            self.uploads.remove_image(image, keep_stem=bool(self._runs))

    def update_options(self, overrides: dict[str, object]) -> None:
        """Apply `overrides` to `options`."""
        options = self.options.apply_overrides(overrides)
        if self._is_protecting:
            raise InputError("The settings cannot be changed during a run.")
        build_cloak_config(self.server_options, options)
        self._invalidate_plan()
        self.options = options
        if "preset" in overrides:
            self._fix_preset()

    def make_plan(self) -> BatchPlan:
        """Return the `protect` calls that the next run would make."""
        pending, outputs = self.pending_images, collect_outputs(self._matching_runs)
        # `protect` skips a finished image only if its file exists. Otherwise it cloaks it again.
        image_digests = [
            image.digest
            for image in self.uploads.inputs
            if image in pending or (image.id in outputs and outputs[image.id].path.exists())
        ]
        pending_digests = [image.digest for image in pending]
        options_digest = hash_options(self._protect_options)
        return plan_batches(Batch(options_digest, image_digests, pending_digests))

    def advance_estimate(self) -> None:
        """Take the next step: compare the presets, preselect one, then start its dry run."""
        if not self.needs_estimate:
            return
        if self.needs_comparison:
            self._update_comparison()
        if self.pending_images and not self.needs_comparison:
            batches, directory = self.make_plan().batches, self._get_run_directory()
            arguments = batches, self._paths_by_digest, directory, self._protect_options
            self.estimate_task = self._worker.submit(partial(estimate_batches, *arguments))

    def restart_estimate(self) -> None:
        """Discard the estimate and start again, as after a failure."""
        self._require_idle()
        self._invalidate_plan()
        self.advance_estimate()

    def start_run(self) -> None:
        """Submit a `protect` call for each batch of `make_plan`."""
        self._require_idle()
        batches, estimate = self.make_plan().batches, self.run_estimate
        if not batches:
            raise InputError("Add some photos first.")
        self._invalidate_plan()
        self._fix_preset()
        options, directory, task = self._protect_options, self._get_run_directory(), None
        self._run_directories[hash_options(options)] = directory
        paths_by_digest = self._paths_by_digest
        estimated_seconds = iter(estimate.batch_seconds if estimate else [])
        for batch in batches:
            paths = [paths_by_digest[digest] for digest in batch.image_digests]
            function = partial(run_batch, batch, paths, directory, self.face_map_directory, options)
            task = self._worker.submit(function, task)
            pending_count, seconds = len(batch.pending_digests), next(estimated_seconds, None)
            self._started_runs.append(ProtectionRun(task, self.options, pending_count, seconds))
        self._runs += self._started_runs

    def start_check(self) -> None:
        """Submit a `check` of the outputs."""
        inputs, report_path = self._require_evaluation_inputs(), self._make_report_path()
        options = build_check_options(self.server_options, inputs)
        directory = self.private_directory / "check"
        task = self._worker.submit(partial(run_check, inputs, options, directory, report_path))
        self.evaluations["check"].append(Evaluation(task, inputs, report_path))

    def start_audit_estimate(self) -> None:
        """Submit the dry run of `start_audit`."""
        inputs = self._require_evaluation_inputs()
        function = partial(run_audit_estimate, inputs, self.audit_options, self._audit_directory)
        self.audit_estimate = Evaluation(self._worker.submit(function), inputs)

    def start_audit(self) -> None:
        """Submit an `audit` of the outputs."""
        inputs, report_path = self._require_evaluation_inputs(), self._make_report_path()
        arguments = inputs, self.audit_options, self._audit_directory, report_path
        task = self._worker.submit(partial(run_audit, *arguments))
        self.evaluations["audit"].append(Evaluation(task, inputs, report_path))
        self.audit_estimate = None  # finished stages shorten a repeated audit

    def cancel_tasks(self) -> None:
        """Cancel the running protection, check or audit."""
        for task in self._running_tasks:
            task.is_cancel_requested = True

    def clear_subject(self) -> None:
        """Delete all private copies and reports, and start with no images."""
        self._require_idle()
        self._invalidate_plan()
        for directory in self.private_directory.glob("*/"):
            remove_directory(directory)
        self._reset_subject()

    @property
    def _protect_options(self) -> ProtectOptions:
        return merge_options(self.server_options, self.options)

    @property
    def _paths_by_digest(self) -> dict[str, Path]:
        return {image.digest: image.path for image in self.uploads.inputs}

    @property
    def _audit_directory(self) -> Path:
        return self.private_directory / "audit"

    @property
    def _matching_runs(self) -> list[ProtectionRun]:
        return [run for run in self._runs if run.options == self.options]

    @property
    def _running_tasks(self) -> list[Task]:
        evaluations = [*self.evaluations["check"], *self.evaluations["audit"]]
        tasks = [run.task for run in self._runs] + [item.task for item in evaluations]
        if self.audit_estimate:
            tasks.append(self.audit_estimate.task)
        return [task for task in tasks if task.is_running]

    @property
    def _is_protecting(self) -> bool:
        return any(run.task.is_running for run in self._runs)

    def _update_comparison(self) -> None:
        """Submit the comparison of the presets, or apply its result once it has ended."""
        if not self.comparison_task:
            configs = build_preset_configs(self.server_options, self.options).configs
            image_count = len(self.pending_images) or ESTIMATE_IMAGE_COUNT
            device = self.server_options.get("device", "auto")
            function = partial(compare_presets, configs, image_count, device)
            self.comparison_task = self._worker.submit(function)
        if self.comparison_task.is_running:
            return
        value = self.comparison_task.result.value  # after a failure, the dry run reports the cause
        self.comparison = value if isinstance(value, PresetComparison) else None
        self.needs_comparison, self.preselection_reason = False, None
        if self.comparison and not self.is_preset_fixed:
            self._preselect_preset(self.comparison)

    def _preselect_preset(self, comparison: PresetComparison) -> None:
        """Select the preset of an interrupted run of these images, or else the recommended one."""
        digests = [image.digest for image in self.uploads.inputs]
        for name in dict.fromkeys([comparison.recommended_preset, *comparison.seconds]):
            options = self.options.apply_overrides({"preset": name})
            options_digest = hash_options(merge_options(self.server_options, options))
            if plan_batches(Batch(options_digest, digests, digests)).resumed_count:
                self.options, self.preselection_reason = options, "checkpoint"
                return
        self.options = self.options.apply_overrides({"preset": comparison.recommended_preset})
        self.preselection_reason = "time"

    def _fix_preset(self) -> None:
        self.is_preset_fixed, self.preselection_reason = True, None

    def _require_idle(self) -> None:
        if self._running_tasks:
            raise InputError("Wait for the work to finish, or cancel it.")

    def _require_evaluation_inputs(self) -> EvaluationInputs:
        self._require_idle()
        inputs = self.evaluation_inputs
        if not inputs.protected_paths:
            raise InputError("Protect the photos first.")
        return inputs

    def _make_report_path(self) -> Path:
        return self.private_directory / "reports" / f"{secrets.token_hex(8)}.html"

    def _get_run_directory(self) -> Path:
        """Return this session's subdirectory for the current options, or an unused path."""
        existing = self._run_directories.get(hash_options(self._protect_options))
        if existing:
            return existing
        name = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{self.options.preset}"
        directories = [*self.output_directory.glob("*"), *self._run_directories.values()]
        used_names = {directory.name for directory in directories}
        if name in used_names:
            name = make_unique_name(name, "", used_names)
        return self.output_directory / name

    def _invalidate_plan(self) -> None:
        self._started_runs = []
        # Not cancelled: it is short, and a restarted worker would measure the device again.
        self.comparison_task, self.needs_comparison = None, True
        if self.estimate_task:
            self.estimate_task.is_cancel_requested = True
            self.estimate_task = None
