import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from PIL import Image
from skimage.data import astronaut

import metacloak
from metacloak import PRESETS
from metacloak.cloak.additive_batch import AdditiveBatch
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.augmentation import render_clean_latents, render_views
from metacloak.cloak.views import sample_views
from metacloak.diffusion.loading import load_autoencoder
from metacloak.imaging.transforms import compress_jpeg, make_training_tensor


def test_gradients_are_normalized_weighted_and_scheduled(make_image):
    calls = []

    def register_brightness(name, scale):
        @metacloak.register("objective", name)
        def compute_brightness(model, batch):
            calls.append(name)
            return scale * batch.images.sum((1, 2, 3))

    register_brightness("brighter", 1e6)
    register_brightness("darker", -1e-6)
    original = make_image(64, 64)
    settings = {"objective": "brighter", "objectives.darker": {"weight": 2, "interval": 3}}
    result = metacloak.protect(original, model="mini", method="advdm", steps=7, settings=settings)
    # Steps 0, 3 and 6 go down, because the weight 2 outweighs 1. The other four go up.
    assert (np.asarray(result.photos[0].image, int) - original == 1).all()
    assert calls.count("darker") == 3


@pytest.mark.parametrize("size", [(64, 64), (192, 64), (100, 150)])
def test_clean_latents_follow_geometry_of_view(make_image, size):
    autoencoder = load_autoencoder("mini", torch.device("cpu"), dtype=torch.float32)
    settings = PRESETS["laptop"].settings.apply_overrides({"upload.crop_chance": 1})
    batch = AdditiveBatch(
        [AdditivePerturbation(make_image(*size), 64, settings)], autoencoder.device
    )
    generator = torch.Generator().manual_seed(0)
    views = sample_views(batch.perturbations, [0] * 12, 64, generator)
    exact = autoencoder.encode(render_views(batch, views, autoencoder, generator, clean=True))[:, 0]
    approximate = render_clean_latents(batch, views, autoencoder)
    assert (approximate - exact).norm() < 0.7 * (approximate.roll(1, 0) - exact).norm()


def test_laptop_shifts_latents_of_real_vae_after_jpeg(small_real_vae):
    """Downloads Stable Diffusion's VAE, and runs it at 96 px."""
    original = Image.fromarray(astronaut()).crop((176, 60, 272, 156))
    options = {"preset": "laptop", "class_name": "object", "steps": 15, "seed": 0}
    protected = metacloak.protect(original, model=small_real_vae, **options).photos[0].image
    delta = np.asarray(protected, int) - original
    control = Image.fromarray((original + delta[::-1, ::-1]).clip(0, 255).astype("B"))

    vae = AutoencoderKL.from_pretrained(small_real_vae).requires_grad_(False)
    tensors = [
        make_training_tensor(compress_jpeg(image, 75), 96)
        for image in (original, protected, control)
    ]
    clean, shifted, misplaced = vae.encode(2 * torch.stack(tensors) - 1).latent_dist.mean
    assert (shifted - clean).norm() > 0.5 * clean.norm()
    assert (shifted - clean).norm() > 1.2 * (misplaced - clean).norm()
