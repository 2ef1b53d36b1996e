"""The model adapter, against diffusers' pipelines."""

import pytest
import torch
import torch.nn.functional as F
from diffusers import (
    DDIMScheduler,
    StableDiffusionPipeline,
    StableDiffusionXLImg2ImgPipeline,
    StableDiffusionXLPipeline,
)
from safetensors.torch import load_file, save_file
from small_pipelines import make_generator
from torch.utils._python_dispatch import TorchDispatchMode

from metacloak import mini

PROMPTS = ["a photo", "a photo of a person"]


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.__name__)
        return operator(*args, **(kwargs or {}))


def load_pipeline(directory, pipeline_class):
    options = {} if pipeline_class is StableDiffusionPipeline else {"add_watermarker": False}
    pipeline = pipeline_class.from_pretrained(directory, dtype=torch.float32, **options)
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
    return pipeline


def make_sampling_options(step_count):
    return {"num_inference_steps": step_count, "generator": make_generator(), "output_type": "pt"}


def compute_gradient(model):
    """Return an image gradient, and the bytes that autograd saved for it."""
    saved_sizes = []

    def record_size(tensor):
        saved_sizes.append(tensor.nbytes)
        return tensor

    images = torch.rand(1, 3, 64, 64, generator=make_generator(), requires_grad=True)
    text, noise = model.embed_prompts(["a photo"]), model.sample_noise(1, make_generator())
    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        error = model.compute_denoising_error(model.encode(images), text, noise)
    return torch.autograd.grad(1024 * error.sum(), images)[0], sum(saved_sizes)


@pytest.mark.parametrize("version", ["sd1", "sd2", "sdxl"])
def test_denoising_error_and_gradient_match_diffusers(
    load_cpu_model, get_pipeline_directory, version
):
    directory = get_pipeline_directory(version)
    model, generator = load_cpu_model(directory), make_generator()
    images = torch.rand(2, 3, 32, 32, generator=generator, requires_grad=True)
    noise = model.sample_noise(2, generator)
    text = model.embed_prompts(PROMPTS)
    actual = model.compute_denoising_error(model.encode(images), text, noise)

    if version == "sdxl":
        pipeline, scale = load_pipeline(directory, StableDiffusionXLPipeline), 0.13025
        text, _, pooled, _ = pipeline.encode_prompt(PROMPTS, do_classifier_free_guidance=False)
        time_ids = torch.tensor([[32.0, 32, 0, 0, 32, 32]] * 2)
        xl_inputs = {"text_embeds": pooled, "time_ids": time_ids}
    else:
        pipeline, scale = load_pipeline(directory, StableDiffusionPipeline), 0.18215
        text, xl_inputs = pipeline.encode_prompt(PROMPTS, "cpu", 1, False)[0], None
    posterior = pipeline.vae.encode(2 * images - 1).latent_dist
    latents = (posterior.mean + posterior.std * noise.posterior) * scale
    alpha = pipeline.scheduler.alphas_cumprod[noise.timestep].view(-1, 1, 1, 1)
    noisy_latents = alpha.sqrt() * latents + (1 - alpha).sqrt() * noise.epsilon
    velocity = alpha.sqrt() * noise.epsilon - (1 - alpha).sqrt() * latents
    output = pipeline.unet(noisy_latents, noise.timestep, text, added_cond_kwargs=xl_inputs).sample
    target = velocity if version == "sd2" else noise.epsilon
    expected = F.mse_loss(output, target, reduction="none").mean((1, 2, 3))

    torch.testing.assert_close(actual, expected)
    actual_gradient, expected_gradient = (
        torch.autograd.grad(error.sum(), images)[0] for error in (actual, expected)
    )
    assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


def test_sample_images_matches_pipeline(load_cpu_model):
    pipeline = load_pipeline(mini.MODEL, StableDiffusionPipeline)
    expected = pipeline([PROMPTS[1]] * 2, **make_sampling_options(5)).images
    actual = load_cpu_model().sample_images(PROMPTS[1], 2, 5, make_generator())
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("uses_zeros", [True, False])
def test_sample_images_matches_xl_pipeline(load_cpu_model, copy_pipeline, uses_zeros):
    directory = copy_pipeline("sdxl", force_zeros_for_empty_prompt=uses_zeros)
    pipeline = load_pipeline(directory, StableDiffusionXLPipeline)
    expected = pipeline([PROMPTS[0]] * 2, **make_sampling_options(3)).images
    actual = load_cpu_model(directory).sample_images(PROMPTS[0], 2, 3, make_generator())
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_regenerate_images_matches_xl_pipeline_on_wide_image(
    load_cpu_model, get_pipeline_directory
):
    directory = get_pipeline_directory("sdxl")
    model, images = load_cpu_model(directory), torch.rand(1, 3, 24, 40, generator=make_generator(1))
    pipeline = load_pipeline(directory, StableDiffusionXLImg2ImgPipeline)
    options = {"strength": 0.5, "guidance_scale": 1, **make_sampling_options(4)}
    expected = pipeline("", image=model.encode(images)[:, 0], **options).images
    actual = model.regenerate_images(images, 0.5, 4, make_generator())
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gives_same_gradient(load_cpu_model, dtype):
    (expected, _), (actual, _) = (
        compute_gradient(load_cpu_model()),
        compute_gradient(load_cpu_model(dtype=dtype)),
    )
    assert (actual - expected).norm() < 0.15 * expected.norm()


def test_gradient_checkpointing_gives_same_gradient_in_less_memory(load_cpu_model):
    model = load_cpu_model()
    expected, plain_bytes = compute_gradient(model)
    model.gradient_runner.set_micro_batch_size(0)
    actual, checkpointed_bytes = compute_gradient(model)
    torch.testing.assert_close(actual, expected)
    assert checkpointed_bytes < 0.5 * plain_bytes


def test_xl_vae_that_overflows_float16_stays_finite(load_cpu_model, copy_pipeline):
    directory = copy_pipeline("sdxl")
    path = directory / "vae/diffusion_pytorch_model.safetensors"
    weights = {key: weight.clone() for key, weight in load_file(path).items()}
    for network in "encoder", "decoder":
        weights[f"{network}.conv_in.weight"] *= 3e5
    save_file(weights, path)
    reference, model = load_cpu_model(directory), load_cpu_model(directory, dtype=torch.float16)
    images = torch.rand(1, 3, 32, 32, generator=make_generator())
    torch.testing.assert_close(model.encode(images), reference.encode(images))
    assert model.unet.dtype == torch.float16
    actual, expected = (
        item.sample_images("a", 1, 1, make_generator()) for item in (model, reference)
    )
    assert (actual - expected).abs().max() < 0.1
    assert not model.vae.half().encode(images.half()).latent_dist.mean.isfinite().all()


@pytest.mark.parametrize("version", ["sd1", "sdxl"])
def test_denoising_error_needs_no_host_transfer(load_cpu_model, get_pipeline_directory, version):
    """A CUDA graph cannot contain one."""
    model = load_cpu_model(get_pipeline_directory(version))
    images, noise = torch.rand(1, 3, 32, 32), model.sample_noise(1, make_generator())
    indices = torch.tensor([1])
    model.embed_prompts(PROMPTS)
    with OperatorRecorder() as recorder:
        text = model.embed_prompts(PROMPTS, indices)
        model.compute_denoising_error(model.encode(images), text, noise)
    assert "convolution.default" in recorder.names
    host_operators = "lift_fresh", "_local_scalar", "nonzero"
    assert [name for name in recorder.names if name.startswith(host_operators)] == []


@pytest.mark.parametrize("name", ["mini", "mini2"])
def test_noise_correlation_separates_v_from_implied_epsilon(load_cpu_model, name):
    model = load_cpu_model(name)
    assert abs(model.measure_noise_correlation()) < 0.25
    predict_v = model.run_unet

    def predict_epsilon(latents, timesteps, text):
        return model.scheduler.add_noise(predict_v(latents, timesteps, text), latents, timesteps)

    model.run_unet = predict_epsilon
    assert model.measure_noise_correlation() == pytest.approx(1, abs=0.05)
