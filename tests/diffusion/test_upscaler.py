import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file
from small_pipelines import load_tokenizer, make_generator, make_text_config, make_vae_config
from transformers import CLIPTextModel

from metacloak import DownloadError, ModelError, NotFiniteError, mini
from metacloak.diffusion.upscaler import load_upscaler
from metacloak.purifiers.pipeline import PurifierPipeline
from metacloak.purifiers.specs import DEFAULT_UPSCALER

CPU = torch.device("cpu")
IMAGES = torch.rand(1, 3, 8, 16, generator=make_generator(1))


@pytest.fixture(autouse=True)
def reduce_step_count(monkeypatch):
    monkeypatch.setattr("metacloak.diffusion.upscaler.STEP_COUNT", 2)


@pytest.fixture(scope="module")
def upscaler_directory(tmp_path_factory):
    """The x4 upscaler's architecture, narrow and with random weights."""
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("upscaler")
    schedule = {"beta_schedule": "scaled_linear", "clip_sample": False}
    diffusers.StableDiffusionUpscalePipeline(
        unet=diffusers.UNet2DConditionModel(
            in_channels=7,
            block_out_channels=(16, 16),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            only_cross_attention=(True, False),
            layers_per_block=1,
            norm_num_groups=4,
            cross_attention_dim=16,
            attention_head_dim=2,
            use_linear_projection=True,
            num_class_embeds=1000,
        ),
        vae=diffusers.AutoencoderKL(**make_vae_config(3, 8), scaling_factor=0.08333),
        text_encoder=CLIPTextModel(make_text_config(16, 1)),
        tokenizer=load_tokenizer(),
        scheduler=diffusers.DDIMScheduler(
            prediction_type="v_prediction", steps_offset=1, **schedule
        ),
        low_res_scheduler=diffusers.DDPMScheduler(**schedule),
    ).save_pretrained(directory)
    return directory


@pytest.fixture
def upscaler_copy(upscaler_directory, tmp_path):
    return shutil.copytree(upscaler_directory, tmp_path / "copy")


def test_upscale_images_matches_diffusers_and_prints_nothing(upscaler_directory, capfd):
    upscaler = load_upscaler(str(upscaler_directory), CPU, torch.float32)
    plain = upscaler.upscale_images(IMAGES, 320, make_generator())
    guided = upscaler.upscale_images(IMAGES, 320, make_generator(), "a photo", 9)
    assert capfd.readouterr() == ("", "")
    assert plain.shape == (1, 3, 32, 64)
    assert (plain - guided).abs().max() > 0.01
    pipeline = diffusers.StableDiffusionUpscalePipeline.from_pretrained(upscaler_directory)
    for prompt, actual in ("", plain), ("a photo", guided):  # its default guidance scale is 9
        options = {"noise_level": 320, "generator": make_generator(), "output_type": "pt"}
        expected = pipeline(prompt, IMAGES, 2, **options).images
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_upscaler_vae_stays_in_float32(upscaler_directory):
    upscaler = load_upscaler(str(upscaler_directory), CPU, torch.float16)
    assert upscaler.pipeline.unet.dtype == torch.float16
    assert upscaler.pipeline.vae.dtype == torch.float32
    assert upscaler.upscale_images(IMAGES, 20, make_generator()).dtype == torch.float32


def test_purifiers_use_default_upscaler(upscaler_directory, server, make_image):
    server.add_commit(DEFAULT_UPSCALER, upscaler_directory)
    images, chain = [make_image(37, 32)], ("sr", "tvm", "noisy-upscale")
    first, second, interpolated = (
        next(PurifierPipeline("mini", 32, "cpu", upscaler).iter_purified(images, chain, 0))
        for upscaler in (DEFAULT_UPSCALER, DEFAULT_UPSCALER, "lanczos")
    )
    assert first.size == (37, 32)
    assert first == second != interpolated


@pytest.mark.usefixtures("server")
def test_failed_upscaler_download_recommends_lanczos():
    with pytest.raises(DownloadError) as caught:
        load_upscaler(DEFAULT_UPSCALER, CPU)
    assert "lanczos" in caught.value.hint


def test_load_upscaler_rejects_text_to_image_model():
    with pytest.raises(ModelError, match="it is a StableDiffusionPipeline"):
        load_upscaler(str(mini.MODEL), CPU)


def test_load_upscaler_rejects_other_scale(upscaler_copy):
    (upscaler_copy / "vae/config.json").write_text(json.dumps({"block_out_channels": [8, 8]}))
    with pytest.raises(ModelError, match="its scale is 2, not 4"):
        load_upscaler(str(upscaler_copy), CPU)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("model_index.json", "no model_index.json"),
        ("tokenizer/tokenizer.json", "no vocabulary"),
        ("unet/diffusion_pytorch_model.safetensors", "no safetensors weights in unet"),
        ("low_res_scheduler/scheduler_config.json", "low_res_scheduler"),
    ],
)
def test_load_upscaler_names_missing_file(upscaler_copy, path, message):
    (upscaler_copy / path).unlink()
    with pytest.raises(ModelError, match=message):
        load_upscaler(str(upscaler_copy), CPU)


def test_upscale_images_rejects_nan(upscaler_copy):
    path = upscaler_copy / "vae/diffusion_pytorch_model.safetensors"
    save_file({key: weight * torch.nan for key, weight in load_file(path).items()}, path)
    with pytest.raises(NotFiniteError, match="upscaler"):
        load_upscaler(str(upscaler_copy), CPU).upscale_images(IMAGES, 20, make_generator())
