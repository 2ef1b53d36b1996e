"""A batch of additive perturbations."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.batch import PerturbationBatch, WindowIndices, orient_portrait, stack_padded
from metacloak.cloak.projection import VisibilityProjection


class AdditiveBatch(PerturbationBatch[AdditivePerturbation]):
    """A gray image's pattern is in channel 0, and its other channels are padding."""

    def __init__(self, perturbations: Sequence[AdditivePerturbation], device: torch.device) -> None:
        """Copy `perturbations` to `device`."""
        super().__init__(perturbations, device)
        row_matrices, column_matrices = [], []
        for item, region in self._regions:
            rows, columns = region.rows.to(device), region.columns.to(device)
            if item.is_landscape:
                rows, columns = columns, rows
            row_matrices.append(F.pad(rows, (0, self.delta.shape[2] - rows.shape[1])))
            column_matrices.append(columns.T)
        self._row_matrices = torch.cat(row_matrices)
        self._column_matrices = stack_padded(column_matrices, device)
        self._face_deltas: Tensor | None = None
        self.load_faces()
        if not self.settings.uses_sign_steps:
            self.project = VisibilityProjection(
                self._stack_patterns(item.pixel_values for item in perturbations),
                self._mask,
                self._stack_scalars(item.budget_radius for item in perturbations),
                self.settings.budget,
            )

    def load_faces(self) -> None:
        if any(item.face_perturbations for item in self.perturbations):
            deltas = (item.render_face_deltas() for item in self.perturbations)
            self._face_deltas = self._stack_patterns(deltas)

    def _view_as_planes(self, perturbation: AdditivePerturbation, tensor: Tensor) -> Tensor:
        return orient_portrait(perturbation, tensor)

    def _apply_delta(self, clean_windows: Tensor, indices: WindowIndices) -> Tensor:
        delta = torch.where(self._is_grayscale, self.delta[:, :1], self.delta)
        if self._face_deltas is not None:
            delta, radius = delta + self._face_deltas, self.settings.radius
            delta = delta + (delta.clamp(-radius, radius) - delta).detach()
        rows = self._row_matrices[indices.rows][:, None]
        columns = self._column_matrices[indices.regions][:, None]
        return clean_windows + rows @ delta.index_select(0, indices.images) @ columns
