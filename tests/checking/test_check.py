import base64
import html
import io
import json
import os
import re
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from face_models import build_recognizer, draw_portrait
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio
from typer.testing import CliRunner

import metacloak
from metacloak import InputError, ModelError, mini
from metacloak.checking import runner
from metacloak.cli.main import app


@pytest.fixture
def clean(tmp_path):
    path = tmp_path / "clean" / "a&lt;.png"
    path.parent.mkdir()
    draw_portrait().save(path)
    return path


@pytest.fixture
def written(clean, tmp_path, face_options):
    options = {"preset": "instant", "steps": 4, "radius": 20, "seed": 0, **face_options}
    return metacloak.protect(clean, tmp_path / "protected", **options).photos[0].path


@pytest.fixture
def run_check(tmp_path, face_options):
    def check_images(clean, protected, **options):
        options = {"vae": "mini", **face_options, **options}
        return metacloak.check(clean, protected, tmp_path / "report", **options)

    return check_images


@pytest.fixture
def simulate_download(tmp_path):
    def save_copy(source):
        path = tmp_path / "downloaded.jpg"
        with Image.open(source) as image:
            image.resize((224, 168), Image.Resampling.BICUBIC).save(path, quality=80)
        return path

    return save_copy


def test_check_writes_private_self_contained_report(clean, written, run_check, tmp_path):
    events = []
    result = run_check(clean, written, on_progress=events.append)
    (image,) = result.photos
    pixels = [np.asarray(Image.open(path)) for path in (clean, written)]
    assert image.psnr == pytest.approx(peak_signal_noise_ratio(*pixels))
    assert image.cloak.status == "intact" and 0.3 < image.cloak.remaining_after_upload < 1
    (face,) = image.faces
    assert face.as_is.original_cosine == pytest.approx(1) and face.as_is.cosine < 0.999
    assert image.recognizer == "made the cloak" and "not an independent test" in result.summary[-2]
    assert (events[-1].stage, events[-1].fraction) == ("checking", 1)

    report = tmp_path / "report"
    assert json.loads((report / "check.json").read_text())["format"] == 1
    page = (report / "check.html").read_text("utf-8")
    assert "a&amp;lt;" in page and "a&lt;" not in page
    assert f"<h2>{html.escape(written.name)}</h2>" in page
    assert page.split("<body>")[1].index(result.headline) < 60
    notebook_html = result._repr_html_()
    assert result.headline in notebook_html and f"{image.psnr:.1f} dB" in notebook_html
    assert "a&amp;lt;" in notebook_html and "<img" not in notebook_html
    details = re.findall(r'src="data:image/webp;base64,([^"]+)"', page)
    assert len(details) == page.count("src=")
    for encoded, expected in zip(details[:2], pixels, strict=True):
        assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(encoded))), expected)
    if os.name == "posix":
        assert not any(path.stat().st_mode & 0o077 for path in (report, *report.iterdir()))
        assert not any(path.stat().st_mode & 0o077 for path in report.rglob("*.*"))


def test_interrupted_check_resumes_and_remeasures_changed_inputs(run_check, monkeypatch):
    measure_pair = Mock(wraps=runner.measure_pair)
    monkeypatch.setattr(runner, "measure_pair", measure_pair)
    originals = [draw_portrait(seed=seed) for seed in (0, 1)]

    def count_measurements(copies, **options):
        measure_pair.reset_mock()
        run_check(originals, copies, **options)
        return measure_pair.call_count

    def interrupt_halfway(event):
        if event.fraction == 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_check(originals, originals, on_progress=interrupt_halfway)
    assert count_measurements(originals) == 1
    assert count_measurements([originals[0], originals[1].point(lambda value: value + 1)]) == 1
    assert count_measurements(originals[:1], vae="mini2") == 1
    assert count_measurements(originals[:1], class_name="dog") == 1


def test_latent_shift_matches_diffusers(run_check):
    vae = AutoencoderKL.from_pretrained(mini.MODEL / "vae")
    side = vae.config.sample_size
    original = draw_portrait((), (side, side))
    noise = np.random.default_rng(0).integers(-20, 21, (side, side, 1))
    protected = Image.fromarray((original + noise).astype(np.uint8))
    means = []
    for image in original, protected:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=70)
        batch = torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)[None] / 127.5 - 1
        means.append(vae.encode(batch).latent_dist.mean.detach())
    expected = float((means[1] - means[0]).norm() / means[0].norm())
    (image,) = run_check(original, protected, class_name="dog").photos
    assert image.latent_shift == pytest.approx(expected, rel=0.1)


def test_download_is_paired_by_content_and_measured(clean, written, run_check, simulate_download):
    draw_portrait(seed=1).save(clean.parent / "downloaded.png")
    result = run_check(clean.parent, simulate_download(written))
    (image,) = result.photos
    assert (image.clean, image.cloak.written) == (str(clean), str(written))
    assert image.cloak.status == "detected" and 0.3 < image.cloak.remaining < 1
    assert image.recognizer == "made the cloak"
    assert "downloaded.png" in result.warnings[0]


def test_download_needs_written_file(clean, written, run_check, simulate_download, tmp_path):
    copy = simulate_download(written)
    moved = shutil.move(written.parent, tmp_path / "moved")
    result = run_check(clean, copy)
    assert result.photos[0].cloak.remaining is None and "cannot be measured" in result.summary[0]
    assert run_check(clean, copy, written=moved).photos[0].cloak.status == "detected"


def test_cropped_download_is_not_measured(clean, written, run_check, tmp_path):
    Image.open(written).crop((4, 3, 252, 189)).save(tmp_path / "cropped.jpg")
    (image,) = run_check(clean, tmp_path / "cropped.jpg").photos
    assert (image.cloak.status, image.psnr, image.latent_shift) == ("unknown", None, None)


def test_uncloaked_copy_is_reported(clean, written, run_check, simulate_download):
    for copy in clean, simulate_download(clean):
        result = run_check(clean, copy)
        assert result.photos[0].cloak.status == "absent" and "No cloak was" in result.summary[0]


def test_swapped_pair_is_rejected(clean, written, run_check, simulate_download):
    for protected in written, simulate_download(written):
        with pytest.raises(InputError, match="swapped"):
            run_check(protected, clean)


def test_recognizer_independence_follows_output_record(clean, written, run_check, tmp_path, cache):
    assert run_check(clean, written).photos[0].recognizer == "made the cloak"
    other_model = tmp_path / "other.onnx"
    other_model.write_bytes(build_recognizer(seed=1).SerializeToString())
    assert run_check(clean, written, face_model=other_model).photos[0].recognizer == "independent"

    (record_path,) = (cache / "written-1").glob("*.json")
    fields = json.loads(record_path.read_text())
    del fields["recognizer"]
    record_path.write_text(json.dumps(fields))
    assert "may have been used" in run_check(clean, written).summary[-2]
    record_path.unlink()
    (image,) = run_check(clean, written).photos
    assert (image.cloak.status, image.recognizer) == ("intact", "unknown")


def test_faces_are_compared_with_references(clean, written, run_check):
    assert run_check(clean, written).photos[0].faces[0].compared_with == "original"
    reference = draw_portrait().point(lambda value: value + 10)
    (face,) = run_check(clean, written, reference=reference).photos[0].faces
    assert face.compared_with == "references" and 0.5 < face.as_is.original_cosine < 0.9999
    with pytest.raises(InputError, match="No face"):
        run_check(clean, written, reference=draw_portrait(()))


def test_face_outside_encoded_square_has_no_reconstruction(run_check):
    image = draw_portrait([(32, 64), (544, 64)], (640, 192))
    faces = run_check(image, image).photos[0].faces
    assert [face.reconstruction is None for face in faces] == [False, True]


@pytest.mark.parametrize("option", ["face_model", "face_detector", "vae"])
def test_unloadable_model_is_an_error(clean, run_check, option):
    with pytest.raises(ModelError, match="absent"):
        run_check(clean, clean, **{option: "./absent"})


def test_unusable_inputs_are_rejected(clean, written, run_check, tmp_path):
    with pytest.raises(InputError, match="same picture"):
        run_check(clean, Image.new("RGB", (64, 64)))
    with pytest.raises(InputError, match="contains the protected photos"):
        metacloak.check(clean, written, written.parent / "report")
    (tmp_path / "report").mkdir()
    (tmp_path / "report" / "check.json").write_text("{}")
    with pytest.raises(InputError, match="not from a check"):
        run_check(clean, written)


def test_cli_prints_json_and_loads_no_face_model_for_object(clean, written, tmp_path):
    arguments = ["check", clean, written, "-o", tmp_path / "report", "--json", "--vae", "mini"]
    arguments += ["--class-name", "dog", "--face-model", "./absent", "--face-detector", "./absent"]
    invocation = CliRunner().invoke(app, list(map(str, arguments)))
    document = json.loads(invocation.stdout)
    assert document["face_model"] is None and document["photos"][0]["faces"] == []
    assert document["headline"] in invocation.stderr and "cannot say whether" in invocation.stderr


def test_check_reads_nested_directories(clean, written, run_check, tmp_path):
    for name, path in ("shoot", clean), ("output", written):
        (directory := tmp_path / name / "anna" / "selects").mkdir(parents=True)
        shutil.copy(path, directory)
    (tmp_path / "shoot" / "anna" / ".b.jpg.icloud").touch()
    result = run_check(tmp_path / "shoot", tmp_path / "output")
    assert [image.cloak.status for image in result.photos] == ["intact"]
    assert "iCloud" in result.warnings[0]
