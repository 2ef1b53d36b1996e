"""The `serve` command."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, cast

import platformdirs
import typer

from metacloak import InputError
from metacloak.auditing.config import AuditConfig, AuditOptions
from metacloak.cli.display import handle_cli_errors, print_escaped
from metacloak.cli.options import add_config_options, parse_overrides
from metacloak.dependencies import import_extra
from metacloak.files import ensure_writable
from metacloak.protection.config import ProtectConfig, ProtectOptions
from metacloak.web.presets import build_cloak_config
from metacloak.web.session_options import SessionOptions


@add_config_options(
    ProtectConfig, ["vae", "face_model", "face_detector", "device", "steps", "seed", "settings"]
)
def serve(
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            description="Where protected photos are saved. Default: MetaCloak in your Pictures.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            description="sd15, sdxl, mini, or a pipeline's hub id, directory or file. "
            "Default: sd15; for laptop, sd-vae.",
        ),
    ] = None,
    port: Annotated[
        int,
        typer.Option(
            metavar="N",
            ge=0,
            le=65535,
            description="On 127.0.0.1. Default: any that is free.",
            show_default=False,
        ),
    ] = 0,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", description="Only print the page's address.")
    ] = False,
    audit_overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--audit-set", metavar="NAME=VALUE", description="As --set of audit; may be repeated."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Protect, check and audit photos on a page in your browser."""
    protect_options = cast(ProtectOptions, options | {"model": model})
    audit_options = AuditOptions(model=model, settings=parse_overrides(audit_overrides))
    if "device" in options:
        audit_options["device"] = options["device"]
    with handle_cli_errors("Stopped."):
        for module_name in "starlette", "uvicorn":
            import_extra(module_name, "web")
        if model and model.endswith("-vae"):
            raise InputError(
                "`model` must be a pipeline, which the audit trains.", hint=f"Use `vae={model}`."
            )
        # Validate now, so that an error appears in the terminal in which the flags were typed.
        build_cloak_config(protect_options, SessionOptions())
        AuditConfig.from_options(audit_options)
        output = output or platformdirs.user_pictures_path() / "MetaCloak"
        output_directory = ensure_writable(output.expanduser()).absolute()
        from metacloak.web.server import run_server  # deferred to keep `--help` fast

        run_server(
            port, not no_browser, output_directory, protect_options, audit_options, print_escaped
        )
    with suppress(OSError):  # the terminal may have been closed
        print_escaped("Stopped. The page's copies of the originals are removed.")
        if output_directory.exists():
            print_escaped(f"Protected photos are kept in {output_directory}")
