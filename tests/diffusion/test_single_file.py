"""Small random models, written with the keys of the original implementation."""

import shutil

import huggingface_hub
import pytest
import torch
from diffusers import StableDiffusionXLPipeline
from full_size import write_single_file
from safetensors.torch import load_file, save_file
from small_pipelines import make_generator

import metacloak
from metacloak import DownloadError, ModelError
from metacloak.diffusion.loading import get_model_revision
from metacloak.diffusion.model import LatentDiffusionModel
from metacloak.diffusion.model_files import ALIASES
from metacloak.diffusion.sampling import select_timesteps
from metacloak.diffusion.single_file import read_single_file_info

UNET = "model.diffusion_model."
INPUT = f"{UNET}input_blocks.0.0.weight"
PROJECTION = "conditioner.embedders.1.model.text_projection"
SD1 = {INPUT: (1, 4), "cond_stage_model.transformer.x": (1,)}
SD2 = {INPUT: (1, 4), "cond_stage_model.model.x": (1,)}
XL = {INPUT: (1, 4), f"{UNET}label_emb.x": (1,), "conditioner.embedders.0.transformer.x": (1,)}


@pytest.fixture
def write_model(copy_pipeline, tmp_path):
    """Return a function that writes a pipeline as one file, beside its config directory."""

    def write(version):
        path = tmp_path / "a.v1.safetensors"
        write_single_file(copy_pipeline(version).rename(path.with_suffix(".configs")), path)
        return path

    return write


@pytest.fixture
def write_header(tmp_path):
    """Return a function that writes a file with zero tensors of the given shapes."""

    def write(shapes, metadata=None, yaml=None):
        path = tmp_path / "a.safetensors"
        save_file({key: torch.zeros(shape) for key, shape in shapes.items()}, path, metadata)
        if yaml:
            path.with_suffix(".yaml").write_text(yaml)
        return path

    return write


def read_weights(path):
    return {key: weight.clone() for key, weight in load_file(path).items()}


def assert_same_weights(actual_networks, expected_networks):
    for actual, expected in zip(actual_networks, expected_networks, strict=True):
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("version", "alias"), [("sd1", "sd15"), ("sd2", "sd21-768"), ("sdxl", "sdxl")]
)
def test_single_file_equals_its_directory(
    load_cpu_model, write_model, server, tmp_path, version, alias
):
    path = write_model(version)
    directory = path.with_suffix(".configs").rename(tmp_path / "remote")
    snapshot = server.add_commit(ALIASES[alias], directory)
    models = load_cpu_model(path), load_cpu_model(directory)
    assert_same_weights(*(model.networks for model in models))
    torch.testing.assert_close(
        *(model.sample_images("a", 1, 1, make_generator()) for model in models)
    )
    assert not list(snapshot.rglob("*.safetensors"))


def test_single_file_matches_diffusers(load_cpu_model, write_model, monkeypatch):
    path = write_model("sdxl")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    pipeline = StableDiffusionXLPipeline.from_single_file(
        path, config=str(path.with_suffix(".configs")), add_watermarker=False
    )
    # diffusers detects the second text encoder by its tenth layer, which this one lacks.
    assert_same_weights(
        load_cpu_model(path).networks[:3], [pipeline.unet, pipeline.vae, pipeline.text_encoder]
    )


def test_text_projection_may_be_linear_weight(load_cpu_model, write_model):
    path = write_model("sdxl")
    weights = read_weights(path)
    weights[f"{PROJECTION}.weight"] = weights.pop(PROJECTION).T.contiguous()
    save_file(weights, path)
    assert_same_weights(
        load_cpu_model(path).networks, load_cpu_model(path.with_suffix(".configs")).networks
    )


def test_unused_keys_of_published_files_are_ignored(load_cpu_model, write_model):
    path = write_model("sd2")
    weights = read_weights(path) | {
        "model_ema.decay": torch.ones(()),
        "alphas_cumprod": torch.ones(1000),
        "lora_te_unused.alpha": torch.ones(()),
        "first_stage_model.loss.logvar": torch.ones(()),
        "cond_stage_model.model.logit_scale": torch.ones(()),
        "cond_stage_model.model.text_projection": torch.ones(32, 32),
        "cond_stage_model.model.transformer.resblocks.23.ln_1.bias": torch.ones(32),
    }
    save_file({key: weight.half() for key, weight in weights.items()}, path)
    path.with_suffix(".yaml").write_text("parameterization: eps")
    model, expected = (
        load_cpu_model(path, dtype=torch.float16),
        load_cpu_model(path.with_suffix(".configs")),
    )
    assert_same_weights(model.networks, [network.half() for network in expected.networks])
    assert model.scheduler.config.prediction_type == "epsilon"  # its configs state v


def test_missing_or_unexpected_weight_is_rejected(load_cpu_model, write_model, make_image):
    path = write_model("sdxl")
    weights = read_weights(path)

    def remove_keys(prefix):
        return {key: weight for key, weight in weights.items() if not key.startswith(prefix)}

    for edited_weights, message in (
        (remove_keys("first_stage_model."), "holds no vae"),
        (remove_keys(f"{UNET}out.2.bias"), "unet lacks 1 weights, among them conv_out.bias"),
        (remove_keys(f"{UNET}label_emb.0.2"), "unet lacks the weight label_emb.0.2"),
        (remove_keys(PROJECTION), "text_encoder_2 lacks 1"),
        (weights | {f"{UNET}out.2.bias": torch.ones(5)}, "differ in conv_out.bias"),
        (weights | {f"{UNET}guidance.weight": torch.ones(5)}, "sdxl does not have"),
    ):
        save_file(edited_weights, path)
        with pytest.raises(ModelError, match=message):
            load_cpu_model(path)
    with pytest.raises(ModelError, match="sdxl does not have"):
        metacloak.dry_run(make_image(), model=path, method="advdm")


def test_revision_depends_on_contents_only(load_cpu_model, write_model, tmp_path):
    path, copy = write_model("sd1"), tmp_path / "b.safetensors"
    shutil.copy(path, copy)
    shutil.copy(path.with_suffix(".yaml"), copy.with_suffix(".yaml"))
    shutil.copytree(path.with_suffix(".configs"), copy.with_suffix(".configs"))
    revision, fingerprint = get_model_revision(str(path)), load_cpu_model(path).metadata.fingerprint
    assert get_model_revision(str(copy)) == revision
    weights = read_weights(path)
    save_file(weights | {INPUT: weights[INPUT] + 1}, path)
    assert get_model_revision(str(path)) != revision
    assert load_cpu_model(path).metadata.fingerprint != fingerprint


@pytest.mark.parametrize(
    ("shapes", "header_type", "yaml", "expected_alias", "expected_type"),
    [
        (SD1, None, None, "sd15", "epsilon"),
        (SD1, None, 'params:\n  parameterization: "v"', "sd15", "v_prediction"),
        (SD2, "v", None, "sd21-768", "v_prediction"),
        (SD2, "epsilon", None, "sd21", "epsilon"),
        (SD2, "v", "target: ddpm.LatentDiffusion\n# parameterization: v", "sd21", "epsilon"),
        (XL, None, "title: some other tool's file", "sdxl", "epsilon"),
        (XL, None, "target: denoiser_scaling.VScaling", "sdxl", "v_prediction"),
        (XL | {"v_pred": (0,)}, "epsilon", None, "sdxl", "v_prediction"),
    ],
)
def test_prediction_type_is_read(
    write_header, shapes, header_type, yaml, expected_alias, expected_type
):
    metadata = {"modelspec.prediction_type": header_type} if header_type else None
    info = read_single_file_info(write_header(shapes, metadata, yaml))
    assert (info.base_alias, info.prediction_type) == (expected_alias, expected_type)


def test_header_prediction_type_is_verified(load_cpu_model, write_model, monkeypatch):
    path = write_model("sdxl")
    path.with_suffix(".yaml").unlink()
    with pytest.raises(ModelError, match=r"predicts epsilon, but.*parameterization.*a\.v1\.yaml"):
        load_cpu_model(path)  # the output of random weights is uncorrelated with the noise
    with monkeypatch.context() as patch:
        patch.setattr(LatentDiffusionModel, "run_unet", lambda _, latents, *__: latents)
        assert load_cpu_model(path).scheduler.alphas_cumprod[-1] > 0
        save_file(read_weights(path) | {"v_pred": torch.ones(0), "ztsnr": torch.ones(0)}, path)
        with pytest.raises(ModelError, match="predicts v_prediction, but"):
            load_cpu_model(path)
    model = load_cpu_model(path)
    assert model.scheduler.alphas_cumprod[select_timesteps(model.scheduler, 4)[0]] == 0
    assert model.sample_images("a", 1, 2, make_generator()).std() > 0


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (SD2, r"does not state whether it predicts v.*a\.yaml"),
        (SD1 | {INPUT: (1, 9)}, "an inpainting model"),
        (SD1 | {INPUT: (1, 8)}, "editing model"),
        (XL | {"conditioner.embedders.0.model.x": (1,)}, "an SDXL refiner"),
        (XL | {"edm_mean": (4,)}, "an EDM model"),
        ({INPUT: (1, 4)}, "without its text encoder"),
        ({"lora_unet_mid_block_attentions_0_proj_in.lora_down.weight": (1,)}, "a LoRA"),
        ({"transformer.single_transformer_blocks.0.attn.to_k.lora_A.weight": (1,)}, "a LoRA"),
        ({"double_blocks.0.img_attn.norm.key_norm.scale": (1,)}, "a FLUX model"),
        ({f"{UNET}double_blocks.0.img_attn.qkv.weight": (1,)}, "a FLUX model"),
        ({f"{UNET}joint_blocks.0.x": (1,)}, "Stable Diffusion 3"),
        ({"control_model.time_embed.0.weight": (1,)}, "a ControlNet"),
        ({"emb_params": (1,)}, "Textual Inversion"),
        ({"encoder.down.0.block.0.conv1.bias": (1,)}, "a VAE alone"),
        ({"down_blocks.0.resnets.0.conv1.bias": (1,)}, "use the whole directory"),
        ({"weight": (1,)}, "no Stable Diffusion UNet"),
    ],
)
def test_unsupported_file_type_is_named(load_cpu_model, write_header, shapes, message):
    with pytest.raises(ModelError, match=message):
        load_cpu_model(write_header(shapes))


def test_invalid_safetensors_file_is_rejected(load_cpu_model, write_header, tmp_path):
    torch.save({}, tmp_path / "a.ckpt")
    truncated_path = write_header(SD1)
    truncated_path.write_bytes(truncated_path.read_bytes()[:-1])
    for name, message in (
        (tmp_path / "a.ckpt", r"\.ckpt file is a pickle"),
        (truncated_path, "truncated"),
        ("models/absent.safetensors", "no such file"),
    ):
        with pytest.raises(ModelError, match=message):
            load_cpu_model(name)


@pytest.mark.usefixtures("server")
def test_failed_config_download_gives_command(load_cpu_model, write_header):
    with pytest.raises(DownloadError, match="no weights") as caught:
        load_cpu_model(write_header(XL))
    assert f"hf download {ALIASES['sdxl']} " in caught.value.hint
    assert "--local-dir a.configs" in caught.value.hint
