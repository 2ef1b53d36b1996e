"""Protect and audit a bundled subject on the miniature, with no download."""

from pathlib import Path

from metacloak import mini
from metacloak.auditing.api import run_audit
from metacloak.auditing.config import AuditOptions
from metacloak.auditing.results import Audit
from metacloak.errors import InputError
from metacloak.files import StrPath, atomic_write, ensure_writable
from metacloak.progress import ProgressCallback, ProgressTracker, run_to_completion
from metacloak.protection.api import run_protection
from metacloak.protection.config import ProtectOptions

SUBJECT_SEED = 3
_PROTECTION_WEIGHT, _AUDIT_WEIGHT = 0.25, 0.75


def demo(
    output: StrPath = "metacloak-demo",
    *,
    device: str = "auto",
    on_progress: ProgressCallback | None = None,
) -> Audit:
    """Protect four generated portraits for the miniature, and run the default audit on them.

    Args:
        output: The directory for `clean`, `protected` and `report.html`. It must hold no photos
            other than those of an earlier demo.
        device: auto, cpu, mps, cuda or cuda:N.
        on_progress: Called with each `Progress` event.
    """
    output_directory = ensure_writable(Path(output).expanduser())
    clean, protected = output_directory / "clean", output_directory / "protected"
    _copy_samples(clean, protected)
    progress = ProgressTracker()
    protection_progress = progress.create_child(_PROTECTION_WEIGHT)
    audit_progress = progress.create_child(_AUDIT_WEIGHT)

    protect_options = ProtectOptions(model="mini", seed=0, device=device, overwrite=True)
    run_to_completion(
        run_protection(clean, protected, protect_options, protection_progress), on_progress
    )
    protection_progress.finish()
    audit_options = AuditOptions(model="mini", device=device)
    operation = run_audit(clean, protected, output_directory, audit_options, audit_progress)
    return run_to_completion(operation, on_progress)


def _copy_samples(clean: Path, protected: Path) -> None:
    """Write the sample images to `clean`, unless it or `protected` holds other images."""
    sample_paths = sorted((mini.SAMPLES / f"subject-{SUBJECT_SEED}").iterdir())
    samples = {path.name: path.read_bytes() for path in sample_paths}
    existing = {path.name: path.is_file() and path.read_bytes() for path in clean.glob("[!.]*")}
    if (existing or any(protected.glob("*"))) and existing != samples:
        raise InputError(
            f"{clean.parent} holds photos that are not the demo's.", hint="Choose another `output`."
        )
    clean.parent.mkdir(0o700, parents=True, exist_ok=True)
    for name, content in samples.items():
        with atomic_write(clean / name) as file:
            file.write(content)
