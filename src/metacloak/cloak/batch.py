"""Several perturbations as padded tensors on a device, so that one operator serves them all."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from metacloak.cloak.pattern import BoundedPattern, compute_pattern_means
from metacloak.cloak.perturbation import Perturbation
from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.imaging.transforms import copy_to_device


class Window(NamedTuple):
    """A square of a region, as large as the region's short side."""

    image_index: int
    region_index: int
    """An index into the image's `Perturbation.regions`."""
    offset: int = 0
    """The first pixel along the region's long side."""


class WindowIndices(NamedTuple):
    """Windows as indices on the device, with a row for each window."""

    images: Tensor
    regions: Tensor
    """Indices into the regions of all images."""
    rows: Tensor
    """The window's rows in the concatenated regions."""


class PerturbationBatch[T: Perturbation](BoundedPattern, ABC):
    """A copy of `perturbations` that takes steps on `device`. `store` writes it back.

    Landscape images are transposed, so all regions have the same width and are concatenated by
    rows, and patterns need little padding.
    """

    def __init__(self, perturbations: Sequence[T], device: torch.device) -> None:
        """Copy `perturbations`, which have the same settings and resolution, to `device`."""
        self.settings = perturbations[0].settings
        super().__init__(self.settings.momentum)
        self.perturbations, self.device = perturbations, device
        self._set_bounds(
            self._stack_patterns(item.low for item in perturbations),
            self._stack_patterns(item.high for item in perturbations),
        )
        self.delta.data = self._stack_patterns(item.delta.data for item in perturbations)
        self.velocity.copy_(self._stack_patterns(item.velocity for item in perturbations))
        self._mask = self._stack_patterns(torch.ones_like(item.low) for item in perturbations)
        self.fill_fraction = compute_pattern_means(self._mask, 1.0)
        self._is_grayscale = self._stack_scalars(item.is_grayscale for item in perturbations)
        self._is_landscape = self._stack_scalars(item.is_landscape for item in perturbations)
        self.chroma_weights = torch.where(self._is_grayscale, 1.0, self.settings.chroma_weight)
        """The argument of `take_gradient`. The channels of a gray image are never mixed."""

        self._regions = [(item, region) for item in perturbations for region in item.regions]
        self._clean_pixels = self._concatenate_regions(region.clean for _, region in self._regions)
        self._clean_latents: dict[str, Tensor] = {}
        self._first_regions = [0, *accumulate(len(item.regions) for item in perturbations)]
        self._first_rows = [0, *accumulate(max(r.clean.shape[1:]) for _, r in self._regions)]

    def store(self) -> None:
        """Copy the current patterns and velocities back to `perturbations`."""
        for index, item in enumerate(self.perturbations):
            for stacked, tensor in (self.delta, item.delta), (self.velocity, item.velocity):
                planes = self._view_as_planes(item, tensor.detach())
                unpadded = tuple(slice(length) for length in planes.shape)
                planes.copy_(stacked.detach()[index][unpadded])

    def load_faces(self) -> None:
        """Copy the current face perturbations, if this kind of perturbation has any."""

    def render_windows(self, windows: Sequence[Window], *, clean: bool = False) -> Tensor:
        """Return the NCHW `windows` of the protected images, or of the originals if `clean`."""
        indices = self._make_indices(windows)
        images = _select_rows(self._clean_pixels, indices.rows)
        if not clean:
            images = self._apply_delta(images, indices)
        return self._restore_orientation(images, indices)

    def render_latent_windows(self, windows: Sequence[Window], model: Autoencoder) -> Tensor:
        """Return `windows` of the originals' latents under `model`, repeated to the pixel grid."""
        name = model.metadata.name
        if name not in self._clean_latents:
            self._clean_latents[name] = self._concatenate_regions(
                F.interpolate(
                    region.get_clean_latents(model)[None],
                    region.clean.shape[1:],
                    mode="nearest-exact",
                )[0]
                for _, region in self._regions
            )
        indices = self._make_indices(windows)
        latents = _select_rows(self._clean_latents[name], indices.rows)
        return self._restore_orientation(latents, indices)

    @abstractmethod
    def _view_as_planes(self, perturbation: T, tensor: Tensor) -> Tensor:
        """Return a CHW view of `tensor`, which has the shape of `perturbation.delta`."""

    @abstractmethod
    def _apply_delta(self, clean_windows: Tensor, indices: WindowIndices) -> Tensor:
        """Return the protected windows as a function of `delta`."""

    def _stack_patterns(self, tensors: Iterable[Tensor]) -> Tensor:
        pairs = zip(self.perturbations, tensors, strict=True)
        return stack_padded([self._view_as_planes(*pair) for pair in pairs], self.device)

    def _stack_scalars(self, values: Iterable[float]) -> Tensor:
        return torch.tensor(list(values)).view(-1, 1, 1, 1).to(self.device)

    def _concatenate_regions(self, tensors: Iterable[Tensor]) -> Tensor:
        pairs = zip(self._regions, tensors, strict=True)
        return torch.cat([orient_portrait(item, t.to(self.device)) for (item, _), t in pairs], 1)

    def _make_indices(self, windows: Sequence[Window]) -> WindowIndices:
        values = []
        for window in windows:
            region = self._first_regions[window.image_index] + window.region_index
            values.append((window.image_index, region, self._first_rows[region] + window.offset))
        images, regions, first_rows = copy_to_device(torch.tensor(values).T, self.device)
        rows = first_rows[:, None] + torch.arange(self._clean_pixels.shape[2], device=self.device)
        return WindowIndices(images, regions, rows)

    def _restore_orientation(self, images: Tensor, indices: WindowIndices) -> Tensor:
        return torch.where(self._is_landscape[indices.images], images.mT, images).contiguous()


def orient_portrait(perturbation: Perturbation, planes: Tensor) -> Tensor:
    """Return a view of `planes`, transposed if the image of `perturbation` is a landscape."""
    return planes.mT if perturbation.is_landscape else planes


def stack_padded(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stack `tensors` on `device`, with zeros at the end of each axis up to the largest size."""
    shape = map(max, zip(*(tensor.shape for tensor in tensors), strict=True))
    stacked = torch.zeros(len(tensors), *shape, device=device)
    for destination, tensor in zip(stacked, tensors, strict=True):
        destination[*map(slice, tensor.shape)] = tensor.to(device)
    return stacked


def _select_rows(planes: Tensor, rows: Tensor) -> Tensor:
    """Return the N x H `rows` of the CHW `planes`, as an NCHW batch."""
    selected: Tensor = planes.index_select(1, rows.flatten()).unflatten(1, rows.shape)
    return selected.transpose(0, 1)
