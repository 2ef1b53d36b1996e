"""The calls with which version 0.1.0 wrote the files in `released`.

They ran on a CPU in float32, with the paths and times of model files omitted from cache keys.
"""

import json
from pathlib import Path

from typer.testing import CliRunner

import metacloak
from metacloak import mini
from metacloak.cli.main import app
from metacloak.mini.portraits import subject

IMAGE_PATHS = sorted((mini.SAMPLES / "subject-1").iterdir())
POOL_SETTINGS = {
    "surrogates": 2,
    "pool_steps": 2,
    "steps_per_round": 2,
    "training.lora_rank": 1,
    "training.text_encoder": False,
    "training.learning_rate": 1e-4,
    "training.class_images": 2,
    "training.sampling_steps": 2,
}
PROTECT_OPTIONS = {
    "model": "mini",
    "preset": "paper",
    "steps": 6,
    "seed": 1,
    "device": "cpu",
    "settings": POOL_SETTINGS,
}
VICTIM_SETTINGS = {"steps": 2, "pictures": 2, "sampling_steps": 2}
GRID = """
methods = [{method = "advdm", steps = 2}]
victims = "lora"
purifiers = "jpeg"
"""


def run_protect(output_directory):
    return metacloak.protect(IMAGE_PATHS[0], output_directory, **PROTECT_OPTIONS)


def run_audit(output_directory):
    """Audit three images against copies that are one level brighter."""
    clean = subject(1, 3)
    protected = [image.point(lambda value: value + 1) for image in clean]
    options = {"model": "mini", "metrics": "mini-identity", "seeds": 2, "device": "cpu"}
    settings = VICTIM_SETTINGS | {"training.learning_rate": 1e-4}
    return metacloak.audit(clean, protected, output_directory, settings=settings, **options)


def run_bench(output_directory, **options):
    grid_path = Path(output_directory).with_name("grid.toml")
    grid_path.write_text(GRID)
    options |= {"model": "mini", "count": 1, "device": "cpu", "settings": VICTIM_SETTINGS}
    return metacloak.bench(grid_path, output_directory, **options)


def collect_json_keys(directory):
    """Return the key paths that each command prints with `--json`, by the command's name."""
    protect = ["protect", IMAGE_PATHS[0], "--model", "mini", "--method", "advdm", "--steps", 1]
    subjects = [*protect[:1], mini.SAMPLES / "subject-2", *protect[2:], "--subjects"]
    commands = {
        "protect": [*protect, "-o", directory / "protected"],
        "dry run": [*protect, "--dry-run"],
        "subjects": [*subjects, "-o", directory / "subjects"],
        "score": ["score", *IMAGE_PATHS, "--reference", IMAGE_PATHS[0], "--metric", "mini-face"],
        "doctor": ["doctor", "--model", "mini", "--device", "cpu"],
    }
    keys = {}
    for name, arguments in commands.items():
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        keys[name] = sorted(list_key_paths(json.loads(result.stdout)))
    return keys


def list_key_paths(value, prefix=""):
    """Return the dotted path of every key in the JSON `value`."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    nested = (list_key_paths(item, f"{prefix}{key}.") for key, item in value.items())
    return {prefix + key for key in value}.union(*nested)
