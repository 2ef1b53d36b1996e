"""Autoencoders without a UNet, narrow and random, against diffusers' pipelines."""

import json
from types import SimpleNamespace

import diffusers
import pytest
import torch
from small_pipelines import build_autoencoder, make_generator

import metacloak
from metacloak import ModelError
from metacloak.diffusion.loading import load_autoencoder
from metacloak.diffusion.model_files import ALIASES

CPU = torch.device("cpu")


def save_pipeline(family, directory):
    """Save the autoencoder of `family` for 32 px, beside placeholders for the other components."""
    vae = build_autoencoder(family).requires_grad_(False).eval()
    vae.save_pretrained(directory / "vae")
    config = json.loads((directory / "vae/config.json").read_text())
    (directory / "vae/config.json").write_text(json.dumps(config | {"sample_size": 32}))
    index = {"_class_name": "FluxPipeline", "vae": ["diffusers", type(vae).__name__]}
    for part in "transformer", "text_encoder", "tokenizer", "scheduler":
        index[part] = ["diffusers", "Placeholder"]
        (directory / part).mkdir()
        for name in "config.json", "model.safetensors":
            (directory / part / name).write_text("{}")
    (directory / "model_index.json").write_text(json.dumps(index))
    return vae


def encode_with_pipeline(family, vae, images):
    """Return the latents that the family's pipeline computes, with noise from the seed 0."""
    pipeline = SimpleNamespace(vae=vae)
    if family == "flux":
        return diffusers.FluxImg2ImgPipeline._encode_vae_image(pipeline, images, make_generator())
    if family == "flux2":
        pipeline._patchify_latents = diffusers.Flux2KleinPipeline._patchify_latents
        return diffusers.Flux2KleinPipeline._encode_vae_image(pipeline, images, None)
    if family in ("sana", "taesd"):
        return vae.encode(images)[0] * vae.config.scaling_factor
    # Wan's pipelines have the same expression inline.
    encode_video = diffusers.QwenImageImg2ImgPipeline._encode_vae_image
    return encode_video(pipeline, images[:, :, None], make_generator()).squeeze(2)


@pytest.mark.parametrize(
    ("family", "channel_count", "stride"),
    [
        ("flux", 16, 8),
        ("flux2", 128, 16),
        ("qwen", 16, 8),
        ("wan", 16, 8),
        ("wan22", 16, 16),
        ("sana", 32, 4),
        ("taesd", 4, 8),
    ],
)
def test_autoencoder_matches_pipeline(tmp_path, family, channel_count, stride):
    vae = save_pipeline(family, tmp_path)
    autoencoder = load_autoencoder(str(tmp_path), CPU, dtype=torch.float32)
    images = torch.rand(2, 3, 32, 48, generator=make_generator(1), requires_grad=True)
    mean, deviation = autoencoder.encode(images).unbind(1)
    assert mean.shape == (2, channel_count, 32 // stride, 48 // stride)
    assert autoencoder.latent_format[:2] == (channel_count, stride)

    actual = mean
    if family != "flux2":  # its pipeline takes the mean
        actual = mean + deviation * torch.randn(mean.shape, generator=make_generator())
    expected = encode_with_pipeline(family, vae, 2 * images - 1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    actual_gradient, expected_gradient = (
        torch.autograd.grad(latents.square().sum(), images)[0] for latents in (actual, expected)
    )
    assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()

    is_video = family.startswith(("qwen", "wan"))
    inputs = 2 * images.detach() - 1
    output = vae.encode(inputs[:, :, None] if is_video else inputs)[0]
    decoded = vae.decode(output if torch.is_tensor(output) else output.mean).sample
    expected_images = decoded.squeeze(2) / 2 + 0.5
    torch.testing.assert_close(autoencoder.decode(mean), expected_images, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("flux", {"method": "photoguard"}),
        ("flux2", {"method": "pid"}),
        ("qwen", {"preset": "laptop", "class_name": "dog"}),
        ("wan", {"method": "glaze", "precision": "bfloat16"}),
    ],
)
def test_alias_downloads_only_vae_and_protects(tmp_path, server, make_image, family, options):
    save_pipeline(family, tmp_path / "remote")
    server.add_commit(ALIASES[f"{family}-vae"], tmp_path / "remote")
    image = make_image(50, 37)
    result = metacloak.protect(image, model=f"{family}-vae", steps=3, seed=0, **options)
    assert result.resolution == 32
    assert result.photos[0].image.tobytes() != image.tobytes()
    assert sorted(server.list_downloads()) == [
        "model_index.json",
        "vae/config.json",
        "vae/diffusion_pytorch_model.safetensors",
    ]


def test_unet_method_rejects_pipeline_without_unet(tmp_path, make_image):
    save_pipeline("flux", tmp_path)
    with pytest.raises(ModelError, match=r"only the VAE of a FluxPipeline.*needs a UNet"):
        metacloak.protect(make_image(), model=tmp_path, method="advdm")


def test_later_autoencoder_avoids_float16(tmp_path):
    save_pipeline("wan", tmp_path)
    autoencoder = load_autoencoder(str(tmp_path / "vae"), CPU, dtype=torch.float16)
    autoencoder.gradient_runner.set_micro_batch_size(0)  # Wan has no gradient checkpointing
    assert autoencoder.vae.dtype == torch.float32
