"""Derive command-line flags from the fields of a `CommandConfig`."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from metacloak.auditing.config import AuditConfig
from metacloak.benchmarking.config import BenchConfig
from metacloak.checking.config import CheckConfig
from metacloak.config.base import CommandConfig
from metacloak.config.methods import METHODS
from metacloak.config.victims import VICTIMS
from metacloak.metrics.specs import METRICS
from metacloak.protection.config import ProtectConfig
from metacloak.purifiers.specs import PURIFIERS

JsonFlag = Annotated[bool, typer.Option("--json", description="Print the result as JSON.")]

_FLAG_NAMES = {
    "settings": "--set",
    "metrics": "--metric",
    "subjects": "--subject",
    "protect_subjects": "--subjects",
}
_CHOICES: dict[str, Iterable[str]] = {
    "method": METHODS,
    "metrics": METRICS,
    "purify": PURIFIERS,
    "victim": VICTIMS,
}
_METAVARS = {
    "settings": "NAME=VALUE",
    "purify": "CHAIN",
    "max_size": "PIXELS",
    "ray": "[ADDRESS]",
    "radius": "LEVELS",
    "format": "TYPE",
    "visibility": "LEVEL",
    **dict.fromkeys(["reference", "data"], "DIR"),
    **dict.fromkeys(["vae", "face_model", "face_detector"], "PATH|HUB_ID"),
    "written": "PATH",
}
_METAVARS_BY_TYPE = {bool: None, int: "N", float: "NUMBER"}
_UNPARSED_FIELDS = {"radius"}
"""Numbers that reach the config as text, since it has better messages for their usual mistakes."""
_CONFIG_CLASSES = ProtectConfig, AuditConfig, BenchConfig, CheckConfig
_PARAMETER_NAMES = {"output", *_FLAG_NAMES}.union(*(cls.model_fields for cls in _CONFIG_CLASSES))
_PARAMETER_REFERENCE = re.compile(r"`(?P<name>[a-z_]+)(?:\.(?P<setting>[^`]+)|=(?P<value>[^`]+))?`")


def add_config_options(
    config_class: type[CommandConfig], names: Iterable[str] | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that replaces a command's `**options` with a flag for each field.

    Args:
        config_class: The config whose fields become flags.
        names: The fields to include. Default: all.
    """
    fields = {name: config_class.model_fields[name] for name in names or config_class.model_fields}

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            if "settings" in fields:
                arguments["settings"] = parse_overrides(arguments["settings"])
            for name in fields:
                if arguments[name] is None:
                    del arguments[name]
            command(**arguments)

        *own_parameters, _ = inspect.signature(command).parameters.values()
        flags = [_make_parameter(name, field) for name, field in fields.items()]
        parameters = [*own_parameters, *flags]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {item.name: item.annotation for item in parameters}
        return run_command

    return decorate_command


def parse_overrides(assignments: Iterable[str] | None) -> dict[str, object]:
    """Return the `NAME=VALUE` strings in `assignments` as a mapping."""
    parts = (assignment.partition("=") for assignment in assignments or [])
    return {name.strip(): value.strip() for name, _, value in parts}


def format_parameters_as_flags(text: str) -> str:
    """Return `text` with each parameter that the library quotes in backticks shown as its flag."""

    def format_flag(match: re.Match[str]) -> str:
        if match["name"] not in _PARAMETER_NAMES:
            return match[0]
        value = match["setting"] or (match["value"] or "").strip("'\"")
        flag = _get_flag_name(match["name"])
        return flag if value in ("", "True") else f"{flag} {value}"

    return _PARAMETER_REFERENCE.sub(format_flag, text)


def _get_flag_name(field_name: str) -> str:
    return _FLAG_NAMES.get(field_name, "--" + field_name.replace("_", "-"))


def _make_parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Return the flag of a field. Its default is None, so that the config's own default applies."""
    value_type: Any = str
    help_text = format_parameters_as_flags(" ".join((field.description or "").split()))
    choices = list(_CHOICES.get(name, ()))
    for annotation in field.annotation, *get_args(field.annotation):
        if get_origin(annotation) is Literal:
            choices = list(get_args(annotation))
        elif annotation in (bool, int, float) and name not in _UNPARSED_FIELDS:
            value_type = annotation
    if choices:
        text, separator, default_text = help_text.partition(" Default:")
        help_text = f"{text} One of: {', '.join(choices)}.{separator}{default_text}"
    default = field.get_default(call_default_factory=True)
    if isinstance(default, tuple | Mapping):
        value_type, default = list[str], ", ".join(default)
        help_text += " May be repeated."
    if value_type is not bool and default not in (None, ""):
        help_text += f" Default: {default}."
    metavar = _METAVARS.get(name, _METAVARS_BY_TYPE.get(value_type, "NAME"))
    option = typer.Option(
        _get_flag_name(name), metavar=metavar, description=help_text, show_default=False
    )
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
