"""The owner of a job's state on disk: which inputs are done, which batch resumes, and commits."""

import logging
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from metacloak.cache import compute_digest
from metacloak.files import remove_partial_files
from metacloak.formatting import format_count
from metacloak.imaging.reader import InputImage
from metacloak.protection import checkpoint_files
from metacloak.protection.batching import MAX_BATCH_SIZE, split_into_batches
from metacloak.protection.inputs import PlannedImage, ProtectionJob
from metacloak.protection.lookup import ExistingCloak, Match
from metacloak.protection.output_paths import PlannedOutput, plan_outputs
from metacloak.protection.output_records import remove_partial_records
from metacloak.protection.output_writer import NewCloak, OutputWriter, WrittenOutput

logger = logging.getLogger(__name__)

Batch = Sequence[PlannedImage]


class OutputDirectory:
    """Plans and commits the outputs of one job. With `path=None` they are kept in memory.

    The files on disk are listed by `update_plan`, and again by each `commit` under a lock.

    Attributes:
        items_to_cloak: One input for each distinct image that needs optimization.
        declined_items: The inputs that the objectives cannot change, which are not written.
        written_outputs: The committed outputs, by the index of their input.
        errors: A message for each input whose output could not be committed.
    """

    def __init__(self, job: ProtectionJob, path: Path | None) -> None:
        """Plan the outputs of `job` in `path`, or raise `InputError` as `update_plan` does."""
        self.job, self.path, self.writer = job, path, OutputWriter(job)
        self.declined_items: list[PlannedImage] = []
        self.written_outputs: dict[int, WrittenOutput] = {}
        self.errors: list[str] = []
        self._committed_warnings: dict[int, Sequence[str]] = {}
        """The warnings of each output that a commit has handled, also if it failed."""
        self.update_plan()

    def update_plan(self) -> None:
        """Decide what to reuse, cloak and replace. Raise `InputError` if a target name is taken."""
        self._outputs = self._plan_outputs(allow_renaming=False)
        unique_items: dict[str, PlannedImage] = {}
        for output in filter(_needs_optimization, self._outputs):
            unique_items.setdefault(output.item.pixel_digest, output.item)
        self.items_to_cloak = list(unique_items.values())
        self._uncloaked_digests = set(unique_items)
        logger.info(
            "%d of %d images need a new cloak in %s.",
            len(unique_items),
            len(self._outputs),
            self.path or "memory",
        )

    def decline_items(self, pixel_digests: Collection[str]) -> None:
        """Move the inputs with these `pixel_digests` from `items_to_cloak` to `declined_items`."""
        self.declined_items = [i for i in self.job.items if i.pixel_digest in pixel_digests]
        self.items_to_cloak = [
            item for item in self.items_to_cloak if item.pixel_digest not in pixel_digests
        ]

    def plan_batches(self) -> list[Batch]:
        """Split `items_to_cloak`. An interrupted batch comes first, even if inputs were added."""
        resumed_batch = max(self._list_interrupted_batches(), key=len, default=[])
        items = [item for item in self.items_to_cloak if item not in resumed_batch]
        batches: list[Batch] = [resumed_batch] if resumed_batch else []
        for indices in split_into_batches([item.image.size for item in items]):
            batches.append(items[indices])
        return batches

    def compute_run_name(self, batch: Batch) -> str:
        """Return the name of the checkpoint of `batch`, which also covers the finished inputs."""
        omitted_digests = self._uncloaked_digests - {item.pixel_digest for item in batch}
        origins = [
            (self.job.digests.compute_file_origin(item.image.digest), item not in batch)
            for item in self.job.items
            if item.pixel_digest not in omitted_digests
        ]
        return compute_digest(origins)

    @contextmanager
    def lock_batch(self, batch: Batch) -> Generator[Path | None]:
        """Yield the checkpoint path of `batch`, and delete that file unless the block raises.

        The path is None without an output directory, and while another run holds it.
        """
        if self.path is None:
            yield None
            return
        run_name, image_digests = self.compute_run_name(batch), _get_image_digests(batch)
        with checkpoint_files.lock_checkpoint(run_name, self.path, image_digests) as path:
            yield path

    def load_protected_images(self) -> list[InputImage]:
        """Return up to a batch of finished outputs, which an attacker would train on too."""
        paths: dict[str, Path | None] = {}
        for index, output in enumerate(self._outputs):
            pixel_digest = output.item.pixel_digest
            if index in self.written_outputs:
                paths[pixel_digest] = self.written_outputs[index].protected.path
            elif output.reusable_cloak and pixel_digest not in self._uncloaked_digests:
                paths[pixel_digest] = output.reusable_cloak.path
        last_paths = list(paths.values())[-MAX_BATCH_SIZE:]
        return [InputImage(path, str(path)) for path in last_paths if path]

    def commit(self, new_cloaks: Mapping[str, NewCloak]) -> None:
        """Write `new_cloaks`, which is keyed by pixel digest, and each output that reuses a file.

        If another run has meanwhile finished a cloak of the same image, that one is used.
        """
        if self.path is None:
            self._write_outputs(new_cloaks)
            return
        with checkpoint_files.lock_outputs():
            self._outputs = self._plan_outputs(allow_renaming=True)
            remove_partial_records()
            for directory in {output.target.parent for output in self._outputs if output.target}:
                remove_partial_files(directory)
            self._write_outputs(new_cloaks)

    def delete_superseded_checkpoints(self) -> None:
        """Delete the checkpoints of interrupted runs that had any of the committed inputs."""
        if self.path:
            items = [self.job.items[index] for index in self.written_outputs]
            checkpoint_files.delete_superseded_checkpoints(self.path, _get_image_digests(items))

    def count_finished_outputs(self) -> int:
        """Return the number of inputs whose cloak is in the directory, from any run."""
        return sum(
            index in self.written_outputs or output.is_up_to_date
            for index, output in enumerate(self._outputs)
        )

    def list_warnings(self) -> list[str]:
        """Return the warnings about other cloaks of the inputs, and about the cache."""
        warnings: list[str] = []
        for index, output in enumerate(self._outputs):
            if output.item not in self.declined_items:
                warnings += self._committed_warnings.get(index, output.warnings)
        reusable_cloaks = filter(None, (output.reusable_cloak for output in self._outputs))
        previous_count = sum(cloak.digests != self.job.digests for cloak in reusable_cloaks)
        if previous_count:
            warnings.append(
                f"The cloak of {format_count(previous_count, 'photo')} is from version 0.1.0, in "
                f"which the preset {self.job.config.preset} had other settings. It is kept unless "
                "you choose to overwrite it."
            )
        if self.writer.cache_warning:
            warnings.append(self.writer.cache_warning)
        return list(dict.fromkeys(warnings))

    def _plan_outputs(self, allow_renaming: bool) -> list[PlannedOutput]:
        if self.path is None:
            return [PlannedOutput(item) for item in self.job.items]
        checkpoint_files.check_cache_outside(self.path)
        return plan_outputs(self.job, self.path, allow_renaming=allow_renaming)

    def _list_interrupted_batches(self) -> Generator[Batch]:
        if self.path is None:
            return
        image_digests = _get_image_digests(self.items_to_cloak)
        checkpoints = checkpoint_files.list_checkpointed_images(self.path, image_digests)
        for run_name, batch_digests in checkpoints.items():
            batch = [item for item in self.items_to_cloak if item.image.digest in batch_digests]
            if self.compute_run_name(batch) == run_name:
                yield batch

    def _write_outputs(self, new_cloaks: Mapping[str, NewCloak]) -> None:
        deferred_digests = self._uncloaked_digests - new_cloaks.keys()
        written_cloaks: dict[str, ExistingCloak] = {}
        for index, output in enumerate(self._outputs):
            pixel_digest = output.item.pixel_digest
            if index in self._committed_warnings or pixel_digest in deferred_digests:
                continue
            self._committed_warnings[index] = output.warnings
            existing_cloak = output.reusable_cloak or written_cloaks.get(pixel_digest)
            written = self._write_output(output, existing_cloak or new_cloaks.get(pixel_digest))
            if written:
                self.written_outputs[index] = written
                self._uncloaked_digests.discard(pixel_digest)
                if path := written.protected.path:
                    written_cloaks[pixel_digest] = ExistingCloak(path, written.record, Match.EXACT)

    def _write_output(
        self, output: PlannedOutput, cloak: ExistingCloak | NewCloak | None
    ) -> WrittenOutput | None:
        """Write `cloak` to the target of `output`, or append the reason to `errors`."""
        name = output.item.image.name
        if cloak is None:
            self.errors.append(f"{name} was not written: its cloak was deleted during the run.")
            return None
        if isinstance(cloak, NewCloak):
            written = self.writer.write_new_cloak(output, cloak)
        else:
            written = self.writer.write_existing_cloak(output, cloak)
        if written is None:
            self.errors.append(
                f"{name} was not written: its {self.job.output_format.name} output would have "
                "the pixels of the original. Increase `steps`, `radius` or `quality`."
            )
        return written


def _needs_optimization(output: PlannedOutput) -> bool:
    """A batch that was interrupted during its commit resumes whole, as its checkpoint has it."""
    if output.reusable_cloak is None:
        return True
    run_name = output.reusable_cloak.record.unfinished
    if run_name is None or not output.is_up_to_date:
        return False
    return checkpoint_files.get_checkpoint_path(run_name).exists()


def _get_image_digests(items: Iterable[PlannedImage]) -> list[str]:
    return [item.image.digest for item in items]
