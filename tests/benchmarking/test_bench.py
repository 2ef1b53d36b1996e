import json
from collections import Counter

import pytest
from face_models import draw_portrait
from PIL import Image, ImageChops, ImageStat
from typer.testing import CliRunner

import metacloak
from metacloak import InputError
from metacloak.benchmarking.grid import SUITES, read_grid
from metacloak.benchmarking.records import Record
from metacloak.cli.main import app
from metacloak.errors import MetricUnavailableError
from metacloak.evaluation.victim import VictimTrainer
from metacloak.metrics import lpips
from metacloak.mini.portraits import subject

VICTIM_SETTINGS = {"steps": 1, "pictures": 2, "sampling_steps": 1, "training.class_images": 0}
FAST_OPTIONS = {
    "model": "mini",
    "count": 1,
    "steps": 1,
    "settings": VICTIM_SETTINGS,
    "device": "cpu",
}
DISTINCT_SUITES = list(dict.fromkeys(read_grid(name).name for name in SUITES))
EXTRA_PLOTS = {
    "table7": {"share"},
    "table8": {"radius"},
    "figure4": {"radius", "share"},
    "figure13": {"patterns", "histogram"},
}


@pytest.fixture(scope="module")
def shared_output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("bench")


@pytest.fixture(autouse=True)
def skip_face_detection(monkeypatch):
    """These portraits fill the frame, so detection would take a third of the time to no effect."""
    monkeypatch.setattr("metacloak.faces.haar.find_faces", lambda _: [])


@pytest.fixture
def write_grid(tmp_path):
    def write_text(text):
        (tmp_path / "custom.toml").write_text(text)
        return tmp_path / "custom.toml"

    return write_text


def count_stages(output_directory):
    paths = output_directory.glob("bench-stages-1/*")
    return Counter(path.name.partition("-")[0] for path in paths)


@pytest.mark.parametrize("suite", DISTINCT_SUITES)
def test_suite_runs_on_miniature(shared_output_directory, suite, monkeypatch):
    # One suite renders its plots, which would dominate the time of the others.
    if suite != "figure13":
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    result = metacloak.bench(suite, shared_output_directory, **FAST_OPTIONS)
    assert not result.failed and "the miniature, not Stable Diffusion" in result.table
    paths = result.folder.glob("records/*")
    records = [Record.model_validate_json(path.read_bytes()) for path in paths]
    assert len(records) == result.cells > 2
    assert all(len(record.scores["mini-useful"]) == 4 for record in records)
    expected_names = {"table", "tests", "strength", "pictures", *EXTRA_PLOTS.get(suite, ())}
    assert {path.stem for path in result.files} == expected_names
    assert ("published, " in result.table) == (suite in [f"table{n}" for n in (1, 3, 4, 5, 7, 8)])


def test_bench_resumes_and_shares_stages(write_grid, tmp_path):
    suite = write_grid("methods = ['clean', 'advdm', 'mist']\nshares = [0, 0.5]")
    output_directory = tmp_path / "output"
    plan = metacloak.bench(suite, output_directory, dry_run=True, **FAST_OPTIONS)
    assert (plan.cells, plan.stages, output_directory.exists()) == (5, 11, False)
    assert plan.estimate > 0 and plan._repr_markdown_().startswith("5 cells need 11 stages")
    events = metacloak.iter_bench(suite, output_directory, **FAST_OPTIONS)
    next(event for event in events if event.fraction > 0.5)
    events.close()
    remaining_count = 11 - count_stages(output_directory).total()
    result = metacloak.bench(suite, output_directory, **FAST_OPTIONS)
    assert 0 < result.stages == remaining_count < 11
    expected_counts = {"protect": 2, "purify": 3, "personalise": 3, "score": 3}
    assert count_stages(output_directory) == expected_counts

    records = {(record.label, record.share): record for record in result.records}
    assert records["clean", 0].scores == records["mist", 0].scores != records["mist", 0.5].scores
    training_directory = output_directory / records["mist", 0.5].stages["album"]
    trained_pixels = [Image.open(training_directory / f"{n}.png").tobytes() for n in range(4)]
    clean_indices = [
        index for index, image in enumerate(subject(201, 8)) if image.tobytes() in trained_pixels
    ]
    assert clean_indices == [2, 3]

    display = result._repr_markdown_()
    assert display.startswith(result.table) and "![share](data:image/png;base64,iVBOR" in display
    assert "![pictures]" not in display and "Record" not in repr(result)

    (training_directory / "0.png").write_bytes(b"")
    assert metacloak.bench(suite, output_directory, **FAST_OPTIONS).stages == 1
    longer_options = FAST_OPTIONS | {"steps": 2}
    assert metacloak.bench(suite, output_directory, dry_run=True, **longer_options).stages == 8


def test_failed_cell_keeps_traceback_and_is_retried(write_grid, tmp_path, monkeypatch):
    suite = write_grid("methods = ['clean', 'advdm', 'mist']")
    run_victim, calls = VictimTrainer.run, []

    def fail_second_victim(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise ZeroDivisionError("injected")
        return run_victim(*arguments)

    def read_records():
        paths = sorted(tmp_path.glob("custom/records/*"))
        return [json.loads(path.read_bytes()) for path in paths]

    monkeypatch.setattr(VictimTrainer, "run", fail_second_victim)
    arguments = ["bench", str(suite), "-o", str(tmp_path), "--model=mini", "--count=1", "--steps=1"]
    arguments += [f"--set={name}={value}" for name, value in VICTIM_SETTINGS.items()]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 1 and "Failed: advdm on 201. ZeroDivisionError" in result.stderr
    failed, *succeeded = read_records()
    assert (failed["error"], failed["scores"]) == ("ZeroDivisionError: injected", {})
    assert "in fine_tune_victim" in failed["traceback"]
    assert "in fail_second_victim" in failed["traceback"]
    assert [(bool(r["scores"]), r["traceback"]) for r in succeeded] == [(True, None)] * 2

    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert len(calls) == 4 and [record["traceback"] for record in read_records()] == [None] * 3


def test_grid_accepts_external_images_and_plugins(write_grid, tmp_path):
    (tmp_path / "external/201").mkdir(parents=True)
    for number, image in enumerate(subject(201), 1):
        image.point(lambda value: value ^ 1).save(tmp_path / f"external/201/{number}.png")

    @metacloak.register("purifier", "black")
    def fill_black(image, generator):
        return image.point(lambda _: 0)

    @metacloak.register("metric", "red")
    def measure_red(images, references):
        return [ImageStat.Stat(image).mean[0] for image in images]

    suite = write_grid("methods = {folder = 'external'}\npurifiers = 'black'\nmetrics = 'red'")
    (record,) = metacloak.bench(suite, tmp_path, **FAST_OPTIONS).records
    assert record.psnr == pytest.approx(48.13, abs=0.01) and record.seconds is None
    assert not Image.open(tmp_path / record.stages["album"] / "0.png").getbbox()
    first_sample = Image.open(tmp_path / record.stages["pictures"] / "0.png").crop((0, 0, 64, 64))
    assert record.scores["red"][:1] == measure_red([first_sample], [])


def test_lpips_is_measured_or_reported_unavailable(write_grid, tmp_path, monkeypatch):
    def fail_to_load():
        raise MetricUnavailableError("No weights.")

    def measure_difference(original, protected):
        return ImageStat.Stat(ImageChops.difference(original, protected)).mean[0]

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.setattr(lpips, "get_lpips_source", lambda: "mean absolute difference")
    (tmp_path / "external/201").mkdir(parents=True)
    for number, image in enumerate(subject(201), 1):
        image.point(lambda value: value ^ 2).save(tmp_path / f"external/201/{number}.png")
    suite = write_grid("methods = {folder = 'external'}\nmetrics = 'lpips'")
    monkeypatch.setattr(lpips, "load_lpips", fail_to_load)
    result = metacloak.bench(suite, tmp_path, **FAST_OPTIONS)
    assert "Unavailable: lpips. No weights." in result.notes and "| LPIPS |" not in result.table
    monkeypatch.setattr(lpips, "load_lpips", lambda: measure_difference)
    result = metacloak.bench(suite, tmp_path, **FAST_OPTIONS)
    assert (result.stages, result.records[0].lpips) == (1, 2) and "| LPIPS |" in result.table


def test_bench_rejects_suite_directory_with_foreign_files(tmp_path):
    (tmp_path / "table1").mkdir()
    (tmp_path / "table1/table.md").write_text("written by the user")
    with pytest.raises(InputError, match="did not write"):
        metacloak.bench("table1", tmp_path, **FAST_OPTIONS)


def test_running_bench_has_private_output_and_no_stale_table(write_grid, tmp_path):
    output_directory = tmp_path / "output"
    (output_directory / "custom/records").mkdir(parents=True)
    (output_directory / "custom/table.md").write_text("from an earlier run")
    events = metacloak.iter_bench(write_grid("methods = 'clean'"), output_directory, **FAST_OPTIONS)
    next(event for event in events if event.stage == "benching")
    directories = output_directory, *output_directory.iterdir()
    modes = [directory.stat().st_mode & 0o777 for directory in directories]
    events.close()
    assert modes == [0o700] * 3 and not (output_directory / "custom/table.md").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_address"),
    [
        ("table1 -o x", None),
        ("table1 -o x --ray", "local"),
        ("--ray table1 -o x", "local"),
        ("table1 --ray -o x", "local"),
        ("table1 --ray head:6379 -o x", "head:6379"),
    ],
)
def test_ray_flag_takes_optional_address(monkeypatch, arguments, expected_address):
    def report_arguments(suite, output, ray=None, **_):
        raise InputError(f"{suite} on {ray}")

    monkeypatch.setattr(metacloak, "bench", report_arguments)
    result = CliRunner().invoke(app, ["bench", *arguments.split()])
    assert f"table1 on {expected_address}" in result.stderr


def test_face_presets_run_in_grid(write_grid, face_options, tmp_path):
    (tmp_path / "data/anna").mkdir(parents=True)
    for seed in range(8):
        draw_portrait([(32, 32)], (96, 96), seed).save(tmp_path / f"data/anna/{seed}.png")
    settings = ", ".join(f"{name} = '{path}'" for name, path in face_options.items())
    entries = [
        f"{{ preset = '{name}', settings = {{ {settings} }} }}" for name in ("instant", "laptop")
    ]
    suite = write_grid(f"methods = [{', '.join(entries)}]")
    result = metacloak.bench(suite, tmp_path / "output", data=tmp_path / "data", **FAST_OPTIONS)
    assert not result.failed
    surrogates = {record.label: list(record.surrogates) for record in result.records}
    assert surrogates == {"instant": [], "laptop": ["mini"]}
    assert all(20 < record.psnr < 70 for record in result.records)
