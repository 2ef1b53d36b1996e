import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import metacloak
from metacloak import VICTIMS, Audit, InputError, ModelError, mini
from metacloak.auditing.config import AuditConfig
from metacloak.cli.main import app
from metacloak.config.miniature import scale_for_miniature
from metacloak.diffusion.trainer import Trainer
from metacloak.mini.portraits import subject

CLEAN = mini.SAMPLES / "subject-2"
STEP_COUNT = 2
OPTIONS = {
    "model": "mini",
    "device": "cpu",
    "steps": STEP_COUNT,
    "seeds": 2,
    "purify": "none",
    "settings": {"pictures": 2, "sampling_steps": 1},
}


@pytest.fixture
def protected(tmp_path):
    """A directory with copies of the clean images that are 5 levels brighter."""
    directory = tmp_path / "protected"
    directory.mkdir()
    for path in CLEAN.iterdir():
        Image.open(path).point(lambda value: min(value + 5, 255)).save(directory / path.name)
    return directory


@pytest.fixture
def training_steps(monkeypatch):
    """A list that gains an entry for each training step."""
    losses, run_step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: losses.append(run_step(*args)))
    return losses


def test_audit_writes_results_and_images_but_no_weights(protected, tmp_path):
    output = tmp_path / "output"
    options = OPTIONS | {"purify": ["JPEG + blur", "crop"]}
    *events, result = metacloak.iter_audit(CLEAN, protected, output, **options)
    fractions = [event.fraction for event in events]
    assert fractions == sorted(fractions) and fractions[-1] == 1
    stored = json.loads((output / "results.json").read_text())
    assert (stored["format"], stored["verdict"]) == (1, "inconclusive")  # too few steps to learn
    assert Audit.model_validate(stored) == result
    assert list(result.metrics) == ["mini-identity", "mini-face", "mini-useful"]
    assert [trial.purifier for trial in result.trials] == ["none", "jpeg+blur", "crop"]
    unpurified, chain, crop = result.trials
    assert unpurified.cost.psnr == pytest.approx(20 * np.log10(255 / 5), abs=0.3)  # some clip
    assert chain.cost.psnr < unpurified.cost.psnr and crop.cost is None
    assert [image.largest_change for image in result.photos] == [5] * 4
    assert [len(run.scores["mini-face"]) for run in unpurified.protected.runs] == [4, 4]
    intervals = [trial.protected.means["mini-face"] for trial in result.trials]
    assert all(0 <= interval.low <= interval.high <= 1 for interval in intervals)
    suffixes = {path.suffix for path in output.rglob("*") if path.is_file()}
    assert suffixes == {".json", ".html", ".png"}


def test_audit_computes_only_missing_stages(protected, tmp_path, training_steps):
    output = tmp_path / "output"

    def run_audit(expected_training_count):
        training_steps.clear()
        forecast = metacloak.audit(CLEAN, protected, output, dry_run=True, **OPTIONS)
        assert forecast.training_count == expected_training_count
        assert (forecast.seconds > 0) == (expected_training_count > 0)
        result = metacloak.audit(CLEAN, protected, output, **OPTIONS)
        assert len(training_steps) == expected_training_count * STEP_COUNT
        return result

    expected = run_audit(4)
    assert run_audit(0).trials == expected.trials

    shutil.rmtree(output)
    training_steps.clear()
    for _ in metacloak.iter_audit(CLEAN, protected, output, **OPTIONS):
        if len(training_steps) == 3 * STEP_COUNT + 1:
            break
    assert run_audit(1).trials == expected.trials

    Image.open(protected / "1.png").point(lambda value: value - 1).save(protected / "1.png")
    assert run_audit(2).trials[0].clean == expected.trials[0].clean


def test_audit_recomputes_damaged_stage_of_unchanged_size(tmp_path, training_steps):
    expected = metacloak.audit(CLEAN, CLEAN, tmp_path, **OPTIONS)
    path = tmp_path / expected.trials[0].clean.runs[0].sheet
    content = path.read_bytes()
    path.write_bytes(content[:200] + bytes(50) + content[250:])
    training_steps.clear()
    assert metacloak.audit(CLEAN, CLEAN, tmp_path, **OPTIONS).trials == expected.trials
    assert len(training_steps) == STEP_COUNT and path.read_bytes() == content


def test_interrupted_audit_removes_earlier_verdict(protected, tmp_path):
    output = tmp_path / "output"
    metacloak.audit(CLEAN, CLEAN, output, **OPTIONS)
    with pytest.raises(InputError, match="Unknown victim"):
        metacloak.audit(CLEAN, protected, output, victim="flux")
    assert (output / "results.json").exists()
    events = metacloak.iter_audit(CLEAN, protected, output, **OPTIONS)
    next(event for event in events if event.stage == "loading")
    events.close()
    assert [path.name for path in output.iterdir()] == ["stages-1"]


@pytest.mark.parametrize("is_shared_directory", [False, True])
def test_audit_output_is_private(tmp_path, is_shared_directory):
    output = tmp_path / "output"
    (output / "stages-1").mkdir(parents=True)
    (output / "stages-1" / f".{'0' * 16}.partial").write_bytes(b"left by a killed audit")
    for directory in output, output / "stages-1":
        directory.chmod(0o755)
    if is_shared_directory:
        (output / "notes.txt").touch()
    metacloak.audit(CLEAN, CLEAN, output, **OPTIONS)
    names = "", "stages-1", "report.html", "results.json"
    modes = [(output / name).stat().st_mode & 0o777 for name in names]
    assert modes == [0o755 if is_shared_directory else 0o700, 0o700, 0o600, 0o600]
    assert not list(output.rglob("*.partial"))


def test_share_sets_number_of_protected_images(protected, tmp_path):
    mixed = shutil.copytree(CLEAN, tmp_path / "mixed")
    shutil.copy(protected / "1.png", mixed)
    actual = metacloak.audit(CLEAN, protected, tmp_path / "actual", share=0.1, **OPTIONS)
    expected = metacloak.audit(CLEAN, mixed, tmp_path / "expected", **OPTIONS)
    assert actual.protected_photos == 1
    assert actual.trials[0].protected == expected.trials[0].protected != actual.trials[0].clean


def test_victim_is_scaled_only_for_miniature_and_options_take_precedence():
    assert AuditConfig().build_victim(miniature=False) == VICTIMS["lora"]
    assert AuditConfig().build_victim(miniature=True) == scale_for_miniature(VICTIMS["lora"])
    config = AuditConfig(steps=7, settings={"training.learning_rate": 3e-5})
    victim = config.build_victim(miniature=True)
    assert (victim.steps, victim.training.learning_rate, victim.pictures) == (7, 3e-5, 8)


def test_unavailable_metrics_are_announced_before_training(tmp_path, monkeypatch, training_steps):
    monkeypatch.setitem(sys.modules, "piq", None)
    events = metacloak.iter_audit(CLEAN, CLEAN, tmp_path, metrics="brisque,lpips", **OPTIONS)
    notice = next(event.notice for event in events if event.notice)
    assert "brisque" in notice and "install" in notice and not training_steps
    *_, result = events
    assert set(result.unavailable) == {"brisque", "lpips"}
    assert "brisque" not in result.strangers.means


def test_unavailable_identity_metric_stops_audit(
    edited_mini, tmp_path, monkeypatch, training_steps
):
    for name in ["deepface", *(name for name in sys.modules if name.startswith("deepface."))]:
        monkeypatch.setitem(sys.modules, name, None)
    options = OPTIONS | {"model": edited_mini("metacloak.json", miniature=False)}
    with pytest.raises(ModelError, match=r"needs vgg-cosine.*install.*judge='mini-identity'"):
        metacloak.audit(CLEAN, CLEAN, tmp_path / "output", metrics="mini-identity", **options)
    assert not training_steps


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"victim": "flux"}, "Unknown victim 'flux'"),
        ({"purify": "jpeg+wash"}, "Unknown purifier 'wash'"),
        ({"metrics": "fid"}, "Unknown metric 'fid'"),
        ({"judge": "brisque"}, "Unknown identity metric 'brisque'"),
        ({"share": float("nan")}, "`share` must"),
        ({"seeds": 1}, "`seeds` must.*got 1"),
        ({"steps": 0}, "`steps` must.*got 0"),
    ],
)
def test_audit_rejects_invalid_option_before_loading_model(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        metacloak.audit(CLEAN, CLEAN, tmp_path, model="./absent", **options)


@pytest.mark.parametrize("name", ["report.html", "results.json"])
def test_audit_does_not_replace_unrelated_file(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="would be lost"):
        metacloak.audit(CLEAN, CLEAN, tmp_path, **OPTIONS)


def test_audit_command_prints_stored_results(tmp_path):
    command = f"audit {CLEAN} {CLEAN} -o {tmp_path} --model mini --steps 1 --seeds 2 --purify none"
    command += " --set pictures=2 --set sampling_steps=1 --json"
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert json.loads(result.stdout) == json.loads((tmp_path / "results.json").read_text())
    assert "against lora on mini" in result.stderr and "This will take about" in result.stderr
    assert "--model sd15" in result.stderr


def test_dry_run_estimates_default_model_without_download(protected, tmp_path):
    command = ["audit", str(CLEAN), str(protected), "--device", "cpu"]
    assert CliRunner().invoke(app, command).exit_code == 2
    command += ["--dry-run", "--json", "-o", str(tmp_path / "output")]
    full_size, miniature = (
        json.loads(CliRunner().invoke(app, command + model, catch_exceptions=False).stdout)
        for model in ([], ["--model", "mini"])
    )
    assert (full_size["training_count"], full_size["recipe"]["steps"]) == (12, 500)
    assert full_size["seconds"] > 100 * miniature["seconds"] > 0
    assert miniature["download_bytes"] is None and not (tmp_path / "output").exists()


def test_score_separates_subject_from_other_person(tmp_path):
    for index, image in enumerate(subject(2, 13)[4:] + subject(3, 1)):
        image.save(tmp_path / f"{index}.png")
    command = ["score", str(tmp_path), "--reference", str(CLEAN), "--metric", "mini-identity"]
    result = CliRunner().invoke(app, [*command, "--json"], catch_exceptions=False)
    rating = metacloak.Rating.model_validate_json(result.stdout)
    *subject_scores, other_score = scores = rating.scores["mini-identity"]
    assert min(subject_scores) > 0.7 > other_score and len(subject_scores) == 9
    assert rating.means["mini-identity"].mean == pytest.approx(np.mean(scores))
    assert f"{np.mean(scores):.2f}" in rating._repr_html_()
