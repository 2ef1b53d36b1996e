"""The command `protect`, and what all commands share: flags, help, errors and the log."""

import io
import json
import logging
import os
import re
import signal
import subprocess
import sys
from typing import Literal

import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from metacloak import PRESETS, mini
from metacloak.cli import preset_choice
from metacloak.cli.display import ProgressDisplay, format_table
from metacloak.cli.main import app
from metacloak.cli.options import add_config_options, format_parameters_as_flags
from metacloak.config.base import CommandConfig
from metacloak.protection import batching

SAMPLE_DIRECTORY = mini.SAMPLES / "subject-1"
FAST_FLAGS = "--method", "photoguard", "--steps", 2
COMMANDS = typer.main.get_command(app).commands


def invoke_app(*arguments, application=app, **options):
    arguments = list(map(str, arguments))
    return CliRunner().invoke(application, arguments, catch_exceptions=False, **options)


def invoke_protect(*arguments):
    return invoke_app("protect", "--model", "mini", "--steps", 6, *arguments)


def test_json_is_alone_on_standard_output(tmp_path):
    flags = "--json", "--seed", 987654321, "--set", "training.lora_rank=2"
    arguments = "protect", SAMPLE_DIRECTORY, "-o", tmp_path, "--model", "mini", "--steps", 6
    run = invoke_app("--verbose", *arguments, *flags)
    summary = json.loads(run.stdout)
    assert (run.exit_code, summary["model"], summary["resolution"]) == (0, "mini", 64)
    assert [entry["output"] for entry in summary["photos"]] == sorted(map(str, tmp_path.iterdir()))
    assert summary["settings"]["training"]["lora_rank"] == 2
    assert "nothing real" in summary["warnings"][0]
    assert "This will take about" in run.stderr and "4 of 4 images need a new cloak" in run.stderr
    assert "987654321" not in run.output


def test_summary_escapes_names_and_lists_unprotected_files(tmp_path, make_image):
    undecodable_name = os.fsdecode(b"caf\xe9\x1b[2J.png")
    for seed, name in enumerate(["[red]a.jpg", "[red]a.webp", undecodable_name]):
        make_image(seed=seed).save(tmp_path / name)
    (tmp_path / "clip.mov").touch()
    run = invoke_protect(tmp_path, "-o", tmp_path / "out", "--json", *FAST_FLAGS)
    for expected in "[red]a.png", "[red]a-2.png", "mini at 64 px", "clip.mov (video)":
        assert expected in run.stderr
    assert "\x1b" not in run.output
    assert json.loads(run.stdout)["photos"][-1]["input"] == str(tmp_path / undecodable_name)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["absent.jpg"], "absent.jpg cannot be read: No such file"),
        ([SAMPLE_DIRECTORY, "--model", "sd16"], "'sd16' cannot be loaded"),
        ([SAMPLE_DIRECTORY, "--device", "cuda:99"], "'cuda:99'"),
        ([SAMPLE_DIRECTORY, "--preset", "best"], "quick, standard, strong, paper"),
        ([SAMPLE_DIRECTORY, "--radius", "0"], "--radius must"),
        ([SAMPLE_DIRECTORY, "--radius", "11/255"], "give 11."),
        ([SAMPLE_DIRECTORY, "--radius", "0.043"], "give 11."),
        ([SAMPLE_DIRECTORY, "--quality", "80"], "--format is png"),
        ([SAMPLE_DIRECTORY, "--format", "jpeg", "--quality", "101"], "--quality must"),
        ([SAMPLE_DIRECTORY, "--set", "look_ahead"], "look_ahead"),
        ([SAMPLE_DIRECTORY, "--class-name", " "], "class name"),
        ([mini.SAMPLES], "--subjects"),
    ],
)
def test_invalid_input_gives_message_and_no_output(tmp_path, arguments, expected_message):
    run = invoke_protect(*arguments, "-o", tmp_path / "out", "--json")
    assert (run.exit_code, run.stdout) == (1, "")
    assert expected_message in run.stderr and "Traceback" not in run.stderr
    assert not (tmp_path / "out").exists()


def test_verbose_shows_traceback_and_restores_logger(tmp_path):
    logger = logging.getLogger("metacloak")
    previous_state = logger.level, list(logger.handlers)
    run = invoke_app("--verbose", "protect", "absent.jpg", "-o", tmp_path)
    assert run.exit_code == 1 and "Traceback" in run.stderr
    assert (logger.level, logger.handlers) == previous_state


def test_output_flags_reach_the_written_file(tmp_path, make_image):
    (tmp_path / "shoot/anna").mkdir(parents=True)
    exif = Image.Exif()
    exif[0x013B] = "Anna Artist"
    make_image().save(tmp_path / "shoot/anna/a.jpg", exif=exif, quality=70)
    flags = "--method", "photoguard", "--recursive", "--format", "jpeg", "--quality", 70
    invoke_protect(tmp_path / "shoot", "-o", tmp_path / "kept", *flags)
    run = invoke_protect(tmp_path / "shoot", "-o", tmp_path / "bare", "--strip-metadata", *flags)
    assert "Reused the finished cloak of 1 photo" in run.stdout
    contents = [(tmp_path / name / "anna/a.jpg").read_bytes() for name in ("shoot", "kept", "bare")]
    source, kept, stripped = (Image.open(io.BytesIO(content)) for content in contents)
    assert kept.quantization == source.quantization
    assert [image.getexif().get(0x013B) for image in (kept, stripped)] == ["Anna Artist", None]


def test_subjects_get_a_directory_and_a_json_entry_each(tmp_path):
    directories = mini.SAMPLES / "subject-1", mini.SAMPLES / "subject-2"
    run = invoke_protect(*directories, "-o", tmp_path, "--subjects", "--json", *FAST_FLAGS)
    subjects = json.loads(run.stdout)["subjects"]
    assert list(subjects) == ["subject-1", "subject-2"]
    for name, summary in subjects.items():
        expected = sorted(map(str, (tmp_path / name).iterdir()))
        assert [entry["output"] for entry in summary["photos"]] == expected
    assert run.stderr.count("Unprotected photos of the same subject") == 1


def test_dry_run_reports_cost_and_needs_no_output():
    assert invoke_protect(SAMPLE_DIRECTORY).exit_code == 2
    run = invoke_protect(SAMPLE_DIRECTORY, "--dry-run", "--json")
    forecast = json.loads(run.stdout)
    assert min(forecast[key] for key in ("flops", "seconds", "peak_memory_bytes")) > 0
    assert run.exit_code == 0 and "Would cloak 4 photos" in run.stderr


def test_interrupt_message_counts_finished_batches(tmp_path, monkeypatch):
    def interrupt_second_batch(_, event):
        if event.stage == "crafting" and any(tmp_path.iterdir()):
            raise KeyboardInterrupt

    monkeypatch.setattr(batching, "MAX_BATCH_SIZE", 3)
    monkeypatch.setattr(ProgressDisplay, "show", interrupt_second_batch)
    for _ in range(2):  # the second run counts the outputs of the first
        run = invoke_protect(SAMPLE_DIRECTORY, "-o", tmp_path, *FAST_FLAGS)
        assert run.exit_code == 130 and "3 of 4 photos" in run.stderr
    assert len(list(tmp_path.iterdir())) == 3


def test_sigint_exits_with_status_130_and_no_traceback(tmp_path):
    arguments = "protect", SAMPLE_DIRECTORY, "-o", tmp_path, "--model", "mini"
    with subprocess.Popen(
        [sys.executable, "-m", "metacloak", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if "Training surrogates" in line)
        process.send_signal(signal.SIGINT)
        remaining_output = process.stderr.read()
    assert process.returncode == 130
    assert "No new photo was written" in remaining_output and "Traceback" not in remaining_output
    assert not list(tmp_path.iterdir())


@pytest.fixture
def choose_preset(tmp_path, monkeypatch):
    """Return a function that runs `protect` up to its download, with fixed time estimates."""

    def run_until_download(*flags, is_slow=True, answer=None):
        presets = []

        def record_preset(directories, *_):
            presets.extend(directory.job.config.preset for directory in directories.values())
            raise KeyboardInterrupt

        preset_seconds = dict.fromkeys(PRESETS, 36_000) | {"instant": 40, "laptop": 720}
        monkeypatch.setattr("metacloak.cli.protect.run_jobs", record_preset)
        monkeypatch.setattr(preset_choice, "is_impractical", lambda config, _: is_slow)
        monkeypatch.setattr(preset_choice, "estimate_seconds", lambda *_: 36_000)
        monkeypatch.setattr(preset_choice, "estimate_preset_seconds", lambda *_: preset_seconds)
        monkeypatch.setattr(preset_choice, "is_interactive", lambda: answer is not None)
        run = invoke_app("protect", SAMPLE_DIRECTORY, "-o", tmp_path, *flags, input=answer)
        return run.stderr, *presets

    return run_until_download


def test_slow_run_without_terminal_lists_presets_and_keeps_its_own(choose_preset):
    output, preset = choose_preset()
    assert preset == "standard" and "colab.ipynb" in output and "Which preset" not in output
    assert all(f"--preset {name}" in output for name in PRESETS)
    assert re.search(r"--preset laptop +12 min", output) and "10.0 hours on this machine" in output


@pytest.mark.parametrize(
    ("flags", "answer", "expected"),
    [
        ((), "\n", "laptop"),
        ((), "fast\n Instant \n", "instant"),
        (("--preset", "standard"), "laptop\n", "standard"),
        (("--steps", 100), "laptop\n", "standard"),
    ],
)
def test_terminal_prompts_only_for_default_options(choose_preset, flags, answer, expected):
    assert choose_preset(*flags, answer=answer)[1] == expected


def test_fast_run_gets_no_preset_advice(choose_preset):
    output, preset = choose_preset(is_slow=False, answer="laptop\n")
    assert preset == "standard" and "--preset" not in output


@pytest.fixture(scope="module")
def help_runs():
    """Each command's help, and the modules loaded by then, from one fresh interpreter."""
    program = """if True:
        import json, sys
        from typer.testing import CliRunner
        from metacloak.cli.main import app
        runs = {}
        for command in sys.argv[1:]:
            output = CliRunner().invoke(app, [*command.split(), "--help"]).output
            runs[command] = output, list(sys.modules)
        print(json.dumps(runs))
    """
    return json.loads(subprocess.check_output([sys.executable, "-c", program, "", *COMMANDS]))


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_no_torch(help_runs, command):
    output, module_names = help_runs[command]
    assert "Options:" in output and "`" not in output
    assert "torch" not in module_names


def test_help_lists_research_options_last(help_runs):
    everyday_text, research_text = help_runs["protect"][0].split("Research options:")
    everyday_flags, research_flags = (
        set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE))
        for text in (everyday_text, research_text)
    )
    assert {"--output", "--preset", "--visibility", "--format"} <= everyday_flags
    assert {"--method", "--radius", "--reference", "--set"} <= research_flags
    all_flags = {flag for parameter in COMMANDS["protect"].params for flag in parameter.opts}
    assert all_flags - everyday_flags - research_flags == {"inputs", "-o"}


class ExampleConfig(CommandConfig):
    max_size: int = 5
    """At most `steps`."""
    overwrite: bool = False
    """A switch."""
    precision: Literal["auto", "float32"] | None = None
    """A choice. Default: auto."""
    metrics: tuple[str, ...] = ()
    """A list."""
    settings: dict[str, object] = {}  # noqa: RUF012
    """Overrides."""


@pytest.fixture
def example_app():
    application = typer.Typer(rich_markup_mode=None)

    @application.command()
    @add_config_options(ExampleConfig)
    def print_options(name: str, **options):
        print(json.dumps([name, options]))

    return application


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("--max-size 0 --overwrite", {"max_size": 0, "overwrite": True}),
        ("--metric a --metric b", {"metrics": ["a", "b"]}),
        ("--set a.b=1 --set c=x=y", {"settings": {"a.b": "1", "c": "x=y"}}),
    ],
)
def test_config_options_pass_only_the_given_flags(example_app, flags, expected):
    run = invoke_app("ann", *flags.split(), application=example_app)
    assert json.loads(run.stdout) == ["ann", {"settings": {}} | expected]


def test_config_options_take_help_from_the_fields(example_app):
    help_text = " ".join(invoke_app("--help", application=example_app).stdout.split())
    assert "--max-size PIXELS At most --steps. Default: 5." in help_text
    assert "A choice. One of: auto, float32. Default: auto." in help_text
    assert "--metric NAME A list." in help_text and "May be repeated." in help_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("`max_size`", "--max-size"),
        ("`overwrite=True`", "--overwrite"),
        ("`preset='laptop'`", "--preset laptop"),
        ("`settings.training.lora_rank=2`", "--set training.lora_rank=2"),
        ("`metrics` and `output`", "--metric and --output"),
        ("`pip install x` or `djxl`", "`pip install x` or `djxl`"),
    ],
)
def test_quoted_parameters_become_flags(text, expected):
    assert format_parameters_as_flags(text) == expected


def test_table_aligns_wide_characters_and_keeps_long_cells():
    long_cell = "word " * 60 + "[bold]:smile:"
    assert format_table([["写真", "a"], ["x", long_cell]]) == f"  写真  a\n  x     {long_cell}"
