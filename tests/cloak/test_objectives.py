"""Each objective against its formula, written with plain diffusers and scikit-image."""

import pytest
import torch
from diffusers import DDIMScheduler, StableDiffusionImg2ImgPipeline
from skimage.metrics import structural_similarity

from metacloak import mini
from metacloak.cloak.objectives import ObjectiveGradient, make_target_image
from metacloak.imaging.transforms import image_to_tensor
from metacloak.mini.portraits import subject

PROMPT = "a photo of sks person"


@pytest.fixture(scope="module")
def pipeline():
    pipeline = StableDiffusionImg2ImgPipeline.from_pretrained(mini.MODEL, dtype=torch.float32)
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
    return pipeline


def compute_mse(first, second):
    return ((first - second) ** 2).mean()


def compute_reference_edit(pipeline, latents, text, epsilon):
    scheduler = pipeline.scheduler
    scheduler.set_timesteps(8)
    latents = scheduler.add_noise(latents, epsilon, scheduler.timesteps[4:5])
    for timestep in scheduler.timesteps[4:]:
        prediction = pipeline.unet(latents, timestep, text).sample
        latents = scheduler.step(prediction, timestep, latents).prev_sample
    return -compute_mse(pipeline.vae.decode(latents / pipeline.vae.config.scaling_factor)[0] / 2, 0)


def compute_reference_objective(name, pipeline, protected, clean, noise):
    scale = pipeline.vae.config.scaling_factor
    text = pipeline.encode_prompt(PROMPT, "cpu", 1, False)[0]
    posterior, clean_posterior, target_posterior = (
        pipeline.vae.encode(2 * images - 1).latent_dist
        for images in (protected, clean, make_target_image("pattern", 64)[None])
    )
    if name == "edit":
        return compute_reference_edit(pipeline, posterior.mean * scale, text, noise.epsilon)
    target = target_posterior.mean * scale
    latents = (posterior.mean + posterior.std * noise.posterior) * scale
    alpha = pipeline.scheduler.alphas_cumprod[noise.timestep].sqrt()
    sigma = (1 - alpha**2).sqrt()
    noisy = alpha * latents + sigma * noise.epsilon
    velocity = pipeline.unet(noisy, noise.timestep, text).sample
    error = compute_mse(velocity, alpha * noise.epsilon - sigma * latents)
    target_distance = compute_mse(posterior.mean * scale, target)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "full": True}
    _, ssim = structural_similarity(
        protected[0].numpy(), clean[0].numpy(), channel_axis=0, data_range=1, **options
    )
    dissimilarity = (1 - ssim.mean()) / 2
    assert dissimilarity > 0.1
    return {
        "denoising": error,
        "mist": (1e4 * error - 16384 * target_distance) / 16384,
        "encoder": -target_distance,
        "glaze": -target_distance - 30 * (dissimilarity - 0.05),
        "ace": -compute_mse((noisy - alpha * (alpha * noisy - sigma * velocity)) / sigma, target),
        "pid": compute_mse(posterior.mean, clean_posterior.mean)
        + compute_mse(posterior.logvar, clean_posterior.logvar),
    }[name]


@pytest.mark.parametrize("name", ["ace", "denoising", "edit", "encoder", "glaze", "mist", "pid"])
@torch.no_grad()
def test_objective_matches_formula(load_cpu_model, pipeline, name):
    model, generator = load_cpu_model(), torch.Generator().manual_seed(0)
    clean = image_to_tensor(subject(1, 1)[0])[None]
    protected = (clean + 0.05 * torch.randn(clean.shape, generator=generator)).clamp(0, 1)
    noise, text = model.sample_noise(1, generator), model.embed_prompts([PROMPT])
    actual = ObjectiveGradient(model, name).compute_value(protected, clean, text, *noise)
    expected = float(compute_reference_objective(name, pipeline, protected, clean, noise))
    assert actual.item() == pytest.approx(expected, rel=0.01 if name == "glaze" else 1e-3)


def test_target_pattern_is_half_black_and_half_white():
    image = make_target_image("pattern", 512)
    assert image.unique().tolist() == [0, 1] and image.mean() == pytest.approx(0.5, abs=0.05)
