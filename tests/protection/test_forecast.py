import subprocess
import sys

import pytest
from torch.utils.flop_counter import FlopCounterMode
from work import WORK_LIMITS, count_work

import metacloak
from metacloak import PRESETS, ModelError, mini
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.augmentation import count_views_per_step
from metacloak.faces.face import Face
from metacloak.protection.forecast import summarize_image

IMAGE_PATH = min((mini.SAMPLES / "subject-1").iterdir())
OPTIONS = {"model": "mini", "device": "cpu", "precision": "float32", "class_name": "dog"}
SHORT_SAMPLING = {"training.sampling_steps": 1}


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "standard", "steps": 2, "settings": SHORT_SAMPLING},
        {"preset": "paper", "steps": 2, "settings": SHORT_SAMPLING},
        {"preset": "laptop", "steps": 6},
        {"method": "photoguard-diffusion", "steps": 1},
        {"method": "pid", "steps": 2},
    ],
    ids=lambda options: options.get("preset") or options["method"],
)
def test_dry_run_flops_match_a_real_run(tmp_path, monkeypatch, options):
    monkeypatch.setenv("METACLOAK_CACHE", str(tmp_path))
    forecast = metacloak.dry_run(IMAGE_PATH, **OPTIONS, **options)
    with FlopCounterMode(display=False) as counter:
        for event in metacloak.iter_protect(IMAGE_PATH, seed=1, **OPTIONS, **options):
            if event.stage == "writing":
                break
    assert forecast.flops == pytest.approx(counter.get_total_flops(), rel=0.1)


@pytest.mark.parametrize("preset", WORK_LIMITS)
def test_preset_work_is_within_its_limit(preset):
    gradient_count = 4 * PRESETS[preset].settings.steps
    assert gradient_count * 4e12 < count_work("sd15", preset).flops <= WORK_LIMITS[preset]


@pytest.mark.parametrize("preset", ["standard", "laptop"])
@pytest.mark.parametrize("size", [(600, 200), (96, 100)])
def test_summarize_image_matches_the_perturbation(make_image, preset, size):
    settings = PRESETS[preset].settings.apply_overrides({"objectives.identity.weight": 0})
    faces = [Face(x, 50, side) for x, side in [(20, 20), (50, 30), (70, 25), (48, 90)]]
    perturbation = AdditivePerturbation(make_image(*size), 128, settings, faces)
    summary = summarize_image(size, faces, 128, settings)
    byte_count = sum(tensor.nbytes for tensor in perturbation.state_dict().values())
    assert summary.view_count == count_views_per_step(perturbation)
    assert summary.perturbation_bytes == pytest.approx(byte_count, rel=0.3)


def test_dry_run_time_includes_reading_and_writing(make_image):
    small, large = (
        metacloak.dry_run(make_image(side, side), **OPTIONS, preset="paper", steps=1)
        for side in (64, 2000)
    )
    assert small.flops == large.flops and large.seconds > small.seconds


@pytest.mark.parametrize(
    ("filename", "values", "expected"),
    [
        ("unet/config.json", {"up_block_types": ["UpBlock2D"]}, "2 values for up_block_types"),
        ("unet/config.json", {"up_block_types": ["UpBlock2D", "Other"]}, "block type 'Other'"),
        ("unet/config.json", {"norm_num_groups": 7}, "multiples of 7"),
        ("scheduler/scheduler_config.json", {"beta_schedule": "cubic"}, "beta_schedule 'cubic'"),
    ],
)
def test_dry_run_rejects_the_configs_that_loading_rejects(
    edited_mini, load_cpu_model, filename, values, expected
):
    directory = edited_mini(filename, **values)
    with pytest.raises(ModelError):
        load_cpu_model(directory)
    with pytest.raises(ModelError, match=expected):
        metacloak.dry_run(IMAGE_PATH, **OPTIONS | {"model": directory}, preset="paper")


def test_dry_run_and_doctor_import_no_model_library():
    script = (
        f"import sys, metacloak; metacloak.dry_run({str(IMAGE_PATH)!r}, **{OPTIONS!r}); "
        "metacloak.diagnose(device='cpu'); print(*sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert not {b"diffusers", b"transformers", b"peft"} & set(result.stdout.split())
