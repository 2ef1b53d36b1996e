"""Split the pending images into `protect` calls, so that existing checkpoints stay valid."""

from typing import NamedTuple

from metacloak.web.batches import Batch, read_interrupted_batches


class BatchPlan(NamedTuple):
    """The batches to run, in order."""

    batches: list[Batch]
    resumed_count: int
    """The number of images that resume from a checkpoint."""
    restarted_count: int
    """The number of images whose only checkpoint is for other images or settings."""


def plan_batches(requested: Batch) -> BatchPlan:
    """Return the interrupted batches that `requested` contains, then one for its other images."""
    remaining_digests, interrupted_digests = set(requested.pending_digests), set[str]()
    batches = []
    for batch in read_interrupted_batches():
        interrupted_digests.update(batch.pending_digests)
        if (
            batch.options_digest == requested.options_digest
            and set(batch.image_digests) <= set(requested.image_digests)
            and set(batch.pending_digests) <= remaining_digests
        ):
            batches.append(batch)
            remaining_digests -= set(batch.pending_digests)
    if remaining_digests:
        batches.append(requested._replace(pending_digests=sorted(remaining_digests)))
    resumed_count = len(requested.pending_digests) - len(remaining_digests)
    return BatchPlan(batches, resumed_count, len(remaining_digests & interrupted_digests))
