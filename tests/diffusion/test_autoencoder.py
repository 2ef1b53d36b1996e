import json

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from small_pipelines import make_generator

import metacloak
from metacloak import ModelError, mini
from metacloak.diffusion.loading import load_autoencoder
from metacloak.diffusion.model_files import ALIASES
from metacloak.diffusion.winograd import WinogradConv2d

CPU = torch.device("cpu")


def test_encoder_method_downloads_only_vae_weights(server, make_image):
    snapshot = server.add_commit(ALIASES["sd15"], mini.MODEL)
    assert metacloak.protect(make_image(), method="photoguard", steps=1).resolution == 64
    assert [path.parent.name for path in snapshot.rglob("*.safetensors")] == ["vae"]


def test_bare_vae_gives_pixels_of_its_pipeline(server, make_image):
    server.add_commit(ALIASES["sd-vae"], mini.MODEL / "vae")
    actual, expected = (
        metacloak.protect(make_image(), model=name, method="pid", steps=2, seed=0).photos[0].image
        for name in ("sd-vae", "mini")
    )
    assert actual.tobytes() == expected.tobytes()


def test_several_bare_vaes_share_one_cloak(make_image):
    names = [mini.MODEL / "vae", mini.SECOND / "vae"]
    options = {"preset": "laptop", "class_name": "dog", "steps": 3, "seed": 0}
    results = [metacloak.protect(make_image(), model=model, **options) for model in (names, *names)]
    assert len({result.photos[0].image.tobytes() for result in results}) == 3


def test_unet_method_rejects_bare_vae(make_image):
    with pytest.raises(ModelError, match=r"VAE alone.*needs a UNet"):
        metacloak.protect(make_image(), model=mini.MODEL / "vae", method="advdm")


@pytest.mark.parametrize("name", ["vae.configs", "vae.safetensors"])
def test_replacement_vae_is_used(load_cpu_model, tmp_path, name):
    replacement = AutoencoderKL.from_config(AutoencoderKL.load_config(mini.MODEL / "vae"))
    replacement.save_pretrained(tmp_path / "vae.configs")
    save_file(replacement.state_dict(), tmp_path / "vae.safetensors")
    images = torch.rand(1, 3, 64, 64, generator=make_generator())
    model = load_cpu_model(vae=str(tmp_path / name))
    expected = replacement.encode(2 * images - 1).latent_dist.mean
    torch.testing.assert_close(model.encode(images)[:, 0], expected, atol=1e-4, rtol=1e-4)
    assert model.metadata.fingerprint != load_cpu_model().metadata.fingerprint


@pytest.mark.parametrize("function", [metacloak.protect, metacloak.dry_run])
def test_mismatched_vae_error_names_both_shapes(get_pipeline_directory, make_image, function):
    with pytest.raises(ModelError, match=r"4 x H/2 x W/2.*16 x H/8 x W/8"):
        function(make_image(), model="mini", vae=get_pipeline_directory("sd1") / "vae")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"_class_name": "UNet2DModel"}, "it is a UNet2DModel, and the supported"),
        ({"_class_name": "AutoencoderKL"}, "config.json has no key 'block_out_channels'"),
        ({"model_type": "bert"}, "neither a diffusers pipeline nor an autoencoder"),
        (3, "not a JSON object"),
    ],
)
def test_load_autoencoder_rejects_other_configs(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=message):
        load_autoencoder(str(tmp_path), CPU)


@given(st.integers(1, 2), st.integers(32, 37), st.integers(32, 53) | st.just(600), st.booleans())
def test_winograd_matches_direct_convolution(batch_size, height, width, has_bias):
    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(5, 7, 3, padding=1, bias=has_bias).requires_grad_(False)
    batch = torch.randn(batch_size, 5, height, width, requires_grad=True)
    output_gradient = torch.randn(batch_size, 7, height, width)
    results = []
    for module in convolution, WinogradConv2d(convolution):
        output = module(batch)
        results.append((output, *torch.autograd.grad(output, batch, output_gradient)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_optimized_gradient_matches_diffusers_on_real_vae(small_real_vae):
    autoencoder = load_autoencoder(str(small_real_vae), CPU, dtype=torch.float32)
    autoencoder.stores_half_activations = True
    reference = AutoencoderKL.from_pretrained(small_real_vae).requires_grad_(False)
    images = torch.rand(1, 3, 40, 56, generator=make_generator(), requires_grad=True)
    actual = autoencoder.encode(images)[:, 0]
    expected = reference.encode(2 * images - 1).latent_dist.mean * reference.config.scaling_factor
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    gradients = [
        torch.autograd.grad(latents.square().sum(), images)[0].flatten()
        for latents in (actual, expected)
    ]
    assert F.cosine_similarity(*gradients, dim=0) > 0.999
