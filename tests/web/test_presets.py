"""Preset options, preselection and results, with the real API in this process."""

import io

import pytest
from face_models import draw_portrait
from PIL import Image

from metacloak.advice import describe_alternatives
from metacloak.config.objectives import IDENTITY
from metacloak.config.presets import PRESETS
from metacloak.doctor import ModelStatus
from metacloak.imaging.distortion import measure_psnr
from metacloak.protection import batching
from metacloak.web.downloads import describe_downloads
from metacloak.web.estimates import PresetComparison
from metacloak.web.evaluations import EvaluationInputs, build_check_options, list_check_models
from metacloak.web.presets import build_cloak_config
from metacloak.web.session_options import SessionOptions

CPU_SECONDS = {"instant": 10, "laptop": 900, "quick": 5000, "standard": 22000, "strong": 99000}
CPU_COMPARISON = PresetComparison(4, CPU_SECONDS, {"laptop": "Downloads sd-vae."})
GPU_COMPARISON = PresetComparison(4, dict.fromkeys(CPU_SECONDS, 60), {})
MODEL_STATUSES = {
    "sd15": ModelStatus("sd15", "absent", 4_300_000_000),
    "sd-vae": ModelStatus("sd-vae", "incomplete", 335_000_000),
    "sdxl": ModelStatus("sdxl", "cached", None),
}
WITH_IDENTITY = {"settings": {f"objectives.{IDENTITY}.weight": 1}}
WITHOUT_IDENTITY = {"settings": {f"objectives.{IDENTITY}.weight": 0}}
NAMED_MODELS = {"model": "m", "vae": "v", "face_model": "f"}


@pytest.fixture
def upload_portrait(upload_file, session, face_options):
    session.server_options |= face_options | {"steps": 2}

    def post_portrait(name, **options):
        file = io.BytesIO()
        draw_portrait(**options).save(file, "PNG")
        return upload_file(name, file.getvalue())

    return post_portrait


def choose_preset(client, name):
    return client.post("options", json={"preset": name})


def list_output_names(client):
    images = client.get("state").json()["images"]
    return [image["output"] and image["output"]["name"] for image in images]


@pytest.mark.parametrize(
    ("options", "preset", "expected_models"),
    [
        ({}, "laptop", ["sd-vae", "sface"]),
        ({"vae": "v", "face_model": "f"}, "laptop", ["v", "f"]),
        (NAMED_MODELS, "instant", ["f"]),
        (NAMED_MODELS, "laptop", ["m with v", "f"]),
        (NAMED_MODELS | WITH_IDENTITY, "strong", ["m with v", "f"]),
        (NAMED_MODELS | WITHOUT_IDENTITY, "strong", ["m with v"]),
        ({"model": "mini", "face_detector": "haar"}, "standard", ["mini"]),
    ],
)
def test_preset_receives_only_its_own_models(options, preset, expected_models):
    config = build_cloak_config(options, SessionOptions(preset=preset))
    assert config.describe_networks() == expected_models


@pytest.mark.parametrize(
    ("options", "preset", "expected_names"),
    [
        ({}, "instant", ["SFace", "YuNet"]),
        ({}, "laptop", ["sd-vae (about 335 MB)", "SFace", "YuNet"]),
        (WITH_IDENTITY, "standard", ["sd15 (about 4.3 GB)", "SFace", "YuNet"]),
        ({"model": "sd15", "face_model": __file__}, "laptop", ["the VAE of sd15", "YuNet"]),
        ({"model": "sdxl", "vae": "a/b"} | WITHOUT_IDENTITY, "quick", ["a/b", "YuNet"]),
        ({"model": "mini"}, "standard", []),
    ],
)
def test_download_note_names_missing_weights(options, preset, expected_names):
    config = build_cloak_config(options, SessionOptions(preset=preset))
    note = describe_downloads(config, MODEL_STATUSES) or ""
    labels = note.removesuffix(", unless already cached.").replace(" and ", ", ").split(", ")
    for name, label in zip(expected_names, filter(None, labels), strict=True):
        assert name in label


@pytest.mark.parametrize(
    ("options", "expected_models"),
    [
        ({}, ["sd-vae", "sface", "yunet"]),
        ({"model": "sdxl", "face_detector": "haar"}, ["sdxl", "sface", "yunet"]),
        ({"model": "mini"}, ["mini"]),
        ({"model": "mini", "vae": "v", "face_model": "f", "face_detector": "d"}, ["v", "f", "d"]),
    ],
)
def test_check_uses_server_models(options, expected_models):
    check_options = build_check_options(options, EvaluationInputs([], [], [], "person"))
    assert list_check_models(check_options) == expected_models


def test_miniature_preselects_standard_and_disables_instant(client, finish_comparison):
    state = finish_comparison()
    presets = state["presets"]
    assert (state["options"]["preset"], presets["preselection_reason"]) == ("standard", "time")
    assert presets["advice"] is presets["download_note"] is None
    assert "needs face models" in presets["errors"]["instant"]
    assert choose_preset(client, "instant").text == presets["errors"]["instant"]


def test_preselection_precedes_dry_run(client, session, upload_portrait, finish_comparison):
    upload_portrait("a.png")
    assert client.post("estimate").json()["estimate"] is None
    presets = finish_comparison(CPU_COMPARISON)["presets"]
    assert session.estimate_task.function.args[-1]["preset"] == "laptop"
    assert presets["advice"] == describe_alternatives(CPU_SECONDS)
    assert presets["durations"]["laptop"] == "15 min"
    assert presets["download_note"] == "Downloads sd-vae."
    upload_portrait("b.png", seed=1)
    assert finish_comparison(GPU_COMPARISON)["options"]["preset"] == "standard"


def test_comparison_recommends_only_available_preset():
    comparison = PresetComparison(200, {"laptop": 9000, "standard": 99000}, {})
    assert comparison.recommended_preset == "laptop"
    assert "instant" not in comparison.describe_alternatives()


def test_preselection_keeps_user_choice(client, upload_portrait, finish_comparison):
    client.post("estimate")
    choose_preset(client, "standard")
    state = finish_comparison(CPU_COMPARISON)
    assert state["options"]["preset"] == "standard"
    assert state["presets"]["preselection_reason"] is None and state["presets"]["advice"]


def test_preselection_keeps_preset_of_interrupted_run(
    upload_portrait, finish_comparison, run_protection, restart_session
):
    upload_portrait("a.png")
    finish_comparison(PresetComparison(1, CPU_SECONDS | {"laptop": 4000}, {}))
    run_protection(cancel_stage="crafting")
    assert finish_comparison(GPU_COMPARISON)["options"]["preset"] == "instant"

    restart_session()
    upload_portrait("a.png")
    state = finish_comparison(GPU_COMPARISON)
    assert state["options"]["preset"] == "instant"
    assert state["presets"]["preselection_reason"] == "checkpoint"


def test_declined_image_is_listed_until_protected(client, upload_portrait, run_protection):
    choose_preset(client, "instant")
    upload_portrait("wall.png", markers=())
    run_protection()
    upload_portrait("face.png")
    run_protection()
    assert list_output_names(client) == ["face.png", None]
    [message] = client.get("state").json()["unprotected"]
    assert message.startswith("wall.png: no face was found") and "Choose another preset" in message

    choose_preset(client, "laptop")
    run_protection()
    state = client.get("state").json()
    assert not state["unprotected"]
    assert [image["output"]["face_count"] for image in state["images"]] == [1, 0]


def test_psnr_and_face_map_survive_later_run(client, upload_portrait, run_protection, tmp_path):
    client.post("options", json={"visibility": "high", "preset": "instant"})
    upload_portrait("a.png")
    [result] = run_protection()
    assert result.settings.radius > PRESETS["instant"].settings.radius
    upload_portrait("b.png", seed=1)
    run_protection()
    state = client.get("state").json()
    expected_psnr = measure_psnr(draw_portrait(), Image.open(result.photos[0].path))
    assert state["images"][0]["output"]["psnr"] == pytest.approx(expected_psnr)
    urls = [f"face-maps/{name}" for name in state["results"]["face_maps"]]
    assert len({client.get(url).raise_for_status().content for url in urls}) == 2

    client.post("clear")
    assert client.get(urls[0]).status_code == 404
    assert not list(tmp_path.rglob("*.jpg"))


def test_run_cancelled_between_batches_resumes(
    client, session, upload_portrait, run_protection, execute_task, monkeypatch
):
    monkeypatch.setattr(batching, "MAX_BATCH_SIZE", 1)
    choose_preset(client, "instant")
    upload_portrait("a.png")
    upload_portrait("b.png", seed=1)
    client.post("run")
    task = session.current_run.task

    def is_second_batch(event):
        assert not client.get("state").json()["run"]["is_finishing"]
        return task.has_written and event.stage == "crafting"

    execute_task(task, is_second_batch)
    [result] = run_protection()
    assert [image.done_before for image in result.photos] == [True, False]
    assert list_output_names(client) == ["a.png", "b.png"]
