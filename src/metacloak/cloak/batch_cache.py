"""Keeps one group of perturbations on the device, so its memory does not grow with the images."""

from collections.abc import Sequence
from typing import Any

import torch

from metacloak.cloak.additive_batch import AdditiveBatch
from metacloak.cloak.batch import PerturbationBatch
from metacloak.cloak.color_perturbation import ColorBatch
from metacloak.cloak.perturbation import Perturbation
from metacloak.cloak.schedule import split_into_groups


class BatchCache:
    """While a group is loaded, its perturbations are out of date until `store` or `unload`."""

    def __init__(self, perturbations: Sequence[Perturbation]) -> None:
        """Split `perturbations`, which all have the same class, into `groups`."""
        self.groups = split_into_groups(perturbations)
        self._batch: PerturbationBatch[Any] | None = None

    def load(self, group: Sequence[Any], device: torch.device) -> PerturbationBatch[Any]:
        """Return the batch of `group`, one of `groups`, on `device`. Any other is unloaded."""
        if self._batch is None or self._batch.perturbations is not group:
            self.unload()
            batch_class = ColorBatch if group[0].settings.colour_bound else AdditiveBatch
            self._batch = batch_class(group, device)
        return self._batch

    def load_containing(
        self, perturbation: Perturbation, device: torch.device
    ) -> tuple[PerturbationBatch[Any], int]:
        """Return the batch that contains `perturbation`, on `device`, and its index there."""
        group = next(group for group in self.groups if perturbation in group)
        return self.load(group, device), group.index(perturbation)

    def load_faces(self) -> None:
        """Update the loaded batch after the face perturbations have changed."""
        if self._batch:
            self._batch.load_faces()

    def store(self) -> None:
        """Bring the perturbations up to date."""
        if self._batch:
            self._batch.store()

    def unload(self) -> None:
        """Store and release the batch, after which the perturbations may be modified."""
        self.store()
        self._batch = None
