"""The keywords of each command, and the public names that the API reference must cover."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import get_args

import pytest

import metacloak
from metacloak import InputError
from metacloak.auditing.config import AuditConfig, AuditOptions
from metacloak.benchmarking.config import BenchConfig, BenchOptions
from metacloak.checking.config import CheckConfig, CheckOptions
from metacloak.progress import ProgressStage
from metacloak.protection.config import ProtectConfig, ProtectOptions
from metacloak.protection.job_warnings import list_settings_warnings

OPTIONS_AND_CONFIGS = {
    "protect": (ProtectOptions, ProtectConfig),
    "check": (CheckOptions, CheckConfig),
    "audit": (AuditOptions, AuditConfig),
    "bench": (BenchOptions, BenchConfig),
}
API_REFERENCE = Path(__file__).parents[2] / "docs/api.md"


def list_quoted_names(text):
    """Return the identifiers in the code spans of the Markdown `text`."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return {name for span in re.findall("`([^`]+)`", prose) for name in re.findall(r"\w+", span)}


def read_section(name):
    """Return the section of the API reference whose heading quotes `name`."""
    for section in re.split(r"^#+ ", API_REFERENCE.read_text("utf-8"), flags=re.MULTILINE):
        if name in list_quoted_names(section.partition("\n")[0]):
            return section
    pytest.fail(f"No heading of the API reference names {name}.")


@pytest.mark.parametrize("command", OPTIONS_AND_CONFIGS)
def test_keyword_signature_has_the_fields_of_its_config(command):
    options_class, config_class = OPTIONS_AND_CONFIGS[command]
    assert options_class.__annotations__.keys() == config_class.model_fields.keys()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"radius": 11 / 255}, 11),
        ({"radius": "11/255"}, 11),
        ({"radius": "0.043"}, 11),
        ({"radius": 0.001}, 1),
        ({"settings": {"radius": "8 / 255"}}, 8),
    ],
)
def test_fractional_radius_error_gives_the_grey_levels(options, expected):
    with pytest.raises(InputError, match=rf"give {expected}\.$"):
        ProtectConfig.from_options(options)


@pytest.mark.parametrize("radius", ["wide", "1/0", "nan", 0, 2.5, 256])
def test_other_invalid_radius_is_rejected(radius):
    with pytest.raises(InputError, match="`radius` must"):
        ProtectConfig.from_options({"radius": radius})


@pytest.mark.parametrize("preset", metacloak.PRESETS)
@pytest.mark.parametrize("visibility", ["low", "medium", "high"])
def test_preset_gets_settings_warning_only_if_shortened(preset, visibility):
    options = {"preset": preset, "visibility": visibility}
    assert list_settings_warnings(ProtectConfig.from_options(options).cloak.settings) == []
    settings = ProtectConfig.from_options(options | {"steps": 2}).cloak.settings
    assert "So few steps" in list_settings_warnings(settings)[0]


def test_plugin_types_are_exported():
    assert issubclass(metacloak.Model, metacloak.Autoencoder)
    assert {"images", "noise"} <= set(metacloak.Batch._fields)
    assert set(metacloak.__all__) <= set(dir(metacloak))
    assert not hasattr(metacloak, "Modle")


def test_api_reference_names_every_export_and_stage():
    text = API_REFERENCE.read_text("utf-8")
    assert set(metacloak.__all__) - list_quoted_names(text) == set()
    assert [stage for stage in get_args(ProgressStage) if f"`{stage}`" not in text] == []


@pytest.mark.parametrize("name", metacloak.__all__)
def test_api_reference_names_every_parameter_and_attribute(name):
    value, expected_names = getattr(metacloak, name), set()
    if inspect.isfunction(value):
        expected_names = set(inspect.signature(value).parameters) - {"options"}
        if name in OPTIONS_AND_CONFIGS:
            expected_names |= OPTIONS_AND_CONFIGS[name][1].model_fields.keys()
    elif name in ("Settings", "Model", "Autoencoder"):
        return  # the pages on the algorithm and on plugins are their reference
    elif dataclasses.is_dataclass(value):
        expected_names = {field.name for field in dataclasses.fields(value)}
    elif hasattr(value, "model_fields"):
        expected_names = set(value.model_fields)
    public_names = {name for name in expected_names if not name.startswith("_")}
    if public_names:
        assert public_names - list_quoted_names(read_section(name)) == set()
