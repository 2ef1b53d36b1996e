"""The batched image step, against one image at a time and on a device that holds no values."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from metacloak import PRESETS, NotFiniteError
from metacloak.cloak.additive_batch import AdditiveBatch
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.algorithm import CloakOptimizer
from metacloak.cloak.augmentation import render_views
from metacloak.cloak.color_perturbation import ColorBatch, ColorPerturbation
from metacloak.cloak.objectives import ObjectiveGradient
from metacloak.cloak.regions import ImageRegion
from metacloak.cloak.surrogate_pool import SurrogatePool
from metacloak.cloak.views import sample_views
from metacloak.diffusion.loading import load_autoencoder
from metacloak.faces.face import Face
from metacloak.progress import ProgressTracker, Workload

CPU, META = torch.device("cpu"), torch.device("meta")
SETTINGS = PRESETS["standard"].settings.apply_overrides(
    {"surrogates": 1, "pool_steps": 0, "look_ahead": 0, "surrogate_steps": 0}
    | {"objective": "encoder", "objectives.identity.weight": 0, "objectives.shift.interval": 1}
    | {"chroma_weight": 0.5, "budget.level": 0.3}
)


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.counts[operator] += 1
        return operator(*arguments, **(options or {}))


@pytest.fixture
def images(make_image):
    """Both orientations, a gray image, and one that is smaller than the model's."""
    gray = make_image(90, 200, 1).convert("L")
    return [make_image(150, 100), gray, make_image(40, 50, 2), make_image(64, 64, 3)]


@pytest.fixture
def autoencoder():
    return load_autoencoder("mini", CPU, dtype=torch.float32)


def make_optimizer(model, images, settings):
    generator, progress = torch.Generator().manual_seed(0), ProgressTracker()
    progress.set_workloads({"image step": Workload(settings.steps, 1)})
    perturbations = [AdditivePerturbation(image, 64, settings) for image in images]
    pool = SurrogatePool(model, settings, "person", [], generator)
    return CloakOptimizer([pool], perturbations, settings, generator, progress)


@pytest.mark.parametrize(
    ("perturbation_class", "batch_class", "overrides"),
    [
        (AdditivePerturbation, AdditiveBatch, {}),
        (ColorPerturbation, ColorBatch, {"colour_bound": 0.06}),
    ],
)
def test_batch_steps_each_image_as_if_alone(images, perturbation_class, batch_class, overrides):
    settings = SETTINGS.apply_overrides(overrides | {"upload.jpeg_chance": 0})
    model, generator = SimpleNamespace(resolution=64), torch.Generator().manual_seed(0)
    together, alone = (
        [perturbation_class(image, 64, settings, [Face(30, 30, 20)]) for image in images]
        for _ in range(2)
    )
    views = sample_views(together, [0, 1, 2, 3] * 4, 64, generator)
    targets = torch.rand(len(views), 3, 64, 64, generator=generator)

    def take_steps(perturbations, views, targets):
        batch = batch_class(perturbations, CPU)
        for _ in range(3):
            (render_views(batch, views, model, generator) - targets).square().sum().backward()
            batch.apply_pgd_step(batch.take_gradient(batch.chroma_weights), 3)
        batch.store()

    take_steps(together, views, targets)
    for index, (actual, expected) in enumerate(zip(together, alone, strict=True)):
        own_views = [v._replace(window=v.window._replace(image_index=0)) for v in views[index::4]]
        take_steps([expected], own_views, targets[index::4])
        assert (actual.delta - expected.delta).norm() < 1e-3 * expected.delta.norm()


@pytest.mark.parametrize("output_format", ["png", "webp"])
def test_step_has_fixed_operator_count_and_reads_no_values(
    autoencoder, images, output_format, monkeypatch
):
    """On the meta device, any copy to the host or branch on a value raises an error."""
    latents = torch.zeros(autoencoder.latent_format.channel_count, 8, 8)
    monkeypatch.setattr(ImageRegion, "get_clean_latents", lambda *_: latents)
    overrides = {"format": output_format, "upload.jpeg_chance": 1, "upload.crop_chance": 1}
    model = replace(autoencoder, vae=autoencoder.vae.to(META), device=META)
    model.gradient_runner.set_micro_batch_size(16)
    counts = []
    for batch_images in images, 2 * images:
        optimizer = make_optimizer(model, batch_images, SETTINGS.apply_overrides(overrides))
        events = optimizer.optimize_perturbations()
        next(events)  # loads the batch
        with OperatorCounter() as counter:
            next(events)
        counts.append(counter.counts)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("saves_checkpoint", [False, True])
def test_optimizer_rejects_nan_before_storing_it(
    autoencoder, make_image, monkeypatch, saves_checkpoint
):
    def compute_nan(self, images, *inputs):
        return torch.nan * images.sum((1, 2, 3))

    monkeypatch.setattr(ObjectiveGradient, "compute_value", compute_nan)
    optimizer = make_optimizer(autoencoder, [make_image()], SETTINGS.apply_overrides({"steps": 2}))
    events = optimizer.optimize_perturbations()
    next(events)
    with pytest.raises(NotFiniteError):
        if saves_checkpoint:
            optimizer.state_dict()
        else:
            next(events)
