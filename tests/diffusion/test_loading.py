import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from small_pipelines import build_pipeline

import metacloak
from metacloak import DownloadError, InputError, ModelError, mini
from metacloak.diffusion.architectures import ARCHITECTURES
from metacloak.diffusion.model_directory import build_random_network
from metacloak.diffusion.model_files import ALIASES, find_missing_weights

LEGACY_ATTENTION_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def rename_weights(path, rename_key, extra_weights=None):
    weights = {rename_key(key): value.clone() for key, value in load_file(path).items()}
    path.unlink()
    save_file(weights | (extra_weights or {}), path, {"format": "pt"})


@pytest.mark.parametrize(
    ("version", "preset"), [("sd1", "standard"), ("sd2", "paper"), ("sdxl", "standard")]
)
def test_protect_uses_resolution_of_pipeline(get_pipeline_directory, make_image, version, preset):
    result = metacloak.protect(
        make_image(),
        model=get_pipeline_directory(version),
        preset=preset,
        steps=1,
        class_name="dog",
        face_detector="haar",
        settings={"training.sampling_steps": 1},
    )
    assert result.resolution == 32
    assert result.photos[0].image.tobytes() != make_image().tobytes()
    assert not any("miniature" in warning for warning in result.warnings)


def test_load_model_accepts_weight_names_of_2022(
    load_cpu_model, get_pipeline_directory, copy_pipeline
):
    def get_legacy_attention_key(key):
        for current_name, legacy_name in LEGACY_ATTENTION_NAMES.items():
            key = key.replace(current_name, legacy_name)
        return key

    directory = copy_pipeline("sd1")
    rename_weights(directory / "vae/diffusion_pytorch_model.safetensors", get_legacy_attention_key)
    rename_weights(
        directory / "text_encoder/model.safetensors",
        lambda key: f"text_model.{key.removeprefix('text_model.')}",
        {"text_model.embeddings.position_ids": torch.arange(77)[None]},
    )
    actual, expected = load_cpu_model(directory), load_cpu_model(get_pipeline_directory("sd1"))
    images = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(actual.encode(images), expected.encode(images))
    torch.testing.assert_close(actual.embed_prompts(["a"]), expected.embed_prompts(["a"]))


@pytest.mark.parametrize(
    ("version", "has_float32", "expected_half_count", "expected_count"),
    [("sd1", True, 0, 3), ("sd1", False, 3, 3), ("sdxl", True, 4, 4)],
)
def test_load_model_downloads_one_variant(
    load_cpu_model, copy_pipeline, server, version, has_float32, expected_half_count, expected_count
):
    remote = copy_pipeline(version)
    for path in list(remote.rglob("*.safetensors")):
        shutil.copy(path, path.with_suffix(".fp16.safetensors"))
        if not has_float32:
            path.unlink()
    for name in "v1-5-pruned.safetensors", "unet/diffusion_pytorch_model.non_ema.safetensors":
        (remote / name).touch()
    snapshot = server.add_commit("owner/model", remote)
    assert load_cpu_model("owner/model").resolution == 32
    assert len(list(snapshot.rglob("*.safetensors"))) == expected_count
    assert len(list(snapshot.rglob("*.fp16.safetensors"))) == expected_half_count


def test_find_missing_weights_requires_every_shard(tmp_path):
    (tmp_path / "unet").mkdir()
    for shard in 1, 2:
        assert find_missing_weights(tmp_path, ["unet"]) == ["unet"]
        (tmp_path / f"unet/diffusion_pytorch_model-0000{shard}-of-00002.safetensors").touch()
    assert find_missing_weights(tmp_path, ["unet", "vae"]) == ["vae"]


def test_offline_load_needs_cached_model(load_cpu_model, server, monkeypatch):
    shutil.copytree(mini.MODEL, server.add_commit(ALIASES["sd15"], {}))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load_cpu_model("sd15").resolution == 64
    with pytest.raises(DownloadError, match=r"sd21.*could not be fetched") as caught:
        load_cpu_model("sd21")
    assert isinstance(caught.value, ModelError)
    assert f"copy {ALIASES['sd21']} from another machine" in caught.value.hint


@pytest.mark.parametrize(
    ("version", "path", "values", "message"),
    [
        ("sd1", "unet/config.json", {"addition_embed_type": "text_time"}, "plain text-to-image"),
        ("sd1", "unet/config.json", {"in_channels": 9}, "plain text-to-image"),
        ("sd1", "unet/config.json", {"cross_attention_dim": 8}, "its unet is invalid"),
        ("sd1", "scheduler/scheduler_config.json", {"prediction_type": "sample"}, "epsilon or v"),
        ("sdxl", "model_index.json", {"requires_aesthetics_score": True}, "refiner"),
        ("sdxl", "scheduler/scheduler_config.json", {"sigma_data": 0.5}, "EDM"),
        ("sdxl", "vae/config.json", {"latents_mean": [1, 1, 1, 1]}, "shifts its latents"),
        ("sdxl", "text_encoder_2/config.json", {"num_hidden_layers": 3}, "lacks 16 weights"),
    ],
)
def test_load_model_rejects_unsupported_config(
    load_cpu_model, copy_pipeline, version, path, values, message
):
    with pytest.raises(ModelError, match=message):
        load_cpu_model(copy_pipeline(version, path, **values))


def test_load_model_rejects_newer_metadata(load_cpu_model, edited_mini):
    with pytest.raises(ModelError, match="newer release"):
        load_cpu_model(edited_mini("metacloak.json", format=2))


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("model_index.json", None, "no model_index"),
        ("tokenizer/*", None, "vocabulary"),
        ("vae/*.safetensors", None, "vae/"),
        ("tokenizer/tokenizer.json", b"{}", "its tokenizer is invalid"),
        ("unet/*.safetensors", b"truncated", "its unet is invalid"),
    ],
)
def test_load_model_rejects_missing_or_damaged_file(
    load_cpu_model, edited_mini, pattern, content, message
):
    directory = edited_mini()
    for path in list(directory.glob(pattern)):
        path.unlink()
        if content:
            path.write_bytes(content)
    with pytest.raises(ModelError, match=message):
        load_cpu_model(directory)


@pytest.mark.parametrize("name", ["sd16", "./absent", "", "a b/c", __file__])
def test_load_model_rejects_invalid_name(load_cpu_model, name):
    with pytest.raises(ModelError) as caught:
        load_cpu_model(name)
    assert caught.value.hint.startswith("Set `model`")


def test_loaded_pipeline_is_rejected_with_instruction(make_image):
    message = r"`model.*a directory.*loaded StableDiffusionPipeline.*save_pretrained\(directory\)"
    with pytest.raises(InputError, match=message):
        metacloak.protect(make_image(), model=build_pipeline("sd1"))


def test_load_model_does_not_hide_bug(load_cpu_model, monkeypatch):
    monkeypatch.setattr("metacloak.diffusion.loading.read_resolution", None)
    with pytest.raises(TypeError, match="not callable"):
        load_cpu_model()


def test_reading_configs_imports_no_model_library():
    script = """
import sys
from metacloak.diffusion.model_files import open_model_files, read_resolution
with open_model_files("mini") as source:
    print(read_resolution(source))
print({"torch", "diffusers", "transformers", "bitsandbytes"} & sys.modules.keys())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["64", "set()"]


@pytest.mark.parametrize(
    ("name", "expected_millions"),
    [("sd15", [860, 84, 123]), ("sd21", [866, 84, 340]), ("sdxl", [2567, 84, 123, 695])],
)
def test_architectures_have_published_parameter_counts(name, expected_millions):
    with torch.device("meta"):
        networks = [build_random_network(*entry) for entry in ARCHITECTURES[name].items()]
    assert [round(network.num_parameters() / 1e6) for network in networks] == expected_millions


def test_miniature_is_small_and_recognized_by_path(load_cpu_model):
    assert sum(path.stat().st_size for path in mini.MODEL.rglob("*")) < 20e6
    assert load_cpu_model(mini.MODEL).metadata.miniature
