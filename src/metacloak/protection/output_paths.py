"""Decide which file each input gets in the output directory, and which cloak it can reuse."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from metacloak.errors import InputError
from metacloak.files import make_unique_name, normalize_filename
from metacloak.imaging.writer import is_marked_file, plan_output_paths
from metacloak.protection.inputs import PlannedImage, ProtectionJob
from metacloak.protection.lookup import CloakLookup, ExistingCloak, Match


class PlannedOutput(NamedTuple):
    """What is to be done for one input."""

    item: PlannedImage
    target: Path | None = None
    """None without an output directory."""
    reusable_cloak: ExistingCloak | None = None
    may_replace: bool = False
    warnings: Sequence[str] = ()
    """About the input's other cloaks."""

    @property
    def is_up_to_date(self) -> bool:
        """Whether `target` already holds the requested cloak."""
        return self.reusable_cloak is not None and self.reusable_cloak.path == self.target


def plan_outputs(
    job: ProtectionJob, directory: Path, *, allow_renaming: bool
) -> list[PlannedOutput]:
    """Return an output for each of `job.items`, from the files and records that exist now.

    Args:
        job: The inputs and their config.
        directory: The output directory. Nothing is written to it.
        allow_renaming: Use a numbered name where the default one belongs to another file.

    Raises:
        InputError: If a name belongs to another file, without `allow_renaming` or `job.overwrite`.
    """
    default_targets = _get_default_targets(job, directory)
    cloaks = CloakLookup(job, default_targets).find_cloaks()
    own_files = _match_own_files(job.items, default_targets, cloaks)
    reusable_cloaks = [
        _select_reusable_cloak([own_files.get(index), *cloaks[item.pixel_digest]])
        for index, item in enumerate(job.items)
    ]
    used_cloaks = filter(None, [*own_files.values(), *reusable_cloaks])
    reserved_names = {normalize_filename(str(cloak.path)) for cloak in used_cloaks}
    outputs, conflicts, allocated_paths = [], [], list(default_targets)
    for index, (item, target) in enumerate(zip(job.items, default_targets, strict=True)):
        may_replace, item_cloaks = False, cloaks[item.pixel_digest]
        if index in own_files:
            target, may_replace = own_files[index].path or target, True
        elif normalize_filename(str(target)) in reserved_names:
            target = _find_free_path(target, allocated_paths)
        elif os.path.lexists(target):
            if job.overwrite:
                path = _find_replaceable_file(target, item_cloaks, reserved_names, allocated_paths)
                may_replace = path is not None
                target = path or _find_free_path(target, allocated_paths)
            elif allow_renaming:
                target = _find_free_path(target, allocated_paths)
            else:
                conflicts.append(str(item.subdirectory / target.name))
        allocated_paths.append(target)
        output = PlannedOutput(item, target, reusable_cloaks[index], may_replace)
        outputs.append(output._replace(warnings=_describe_other_cloaks(output, item_cloaks)))
    if conflicts:
        raise InputError(
            f"{directory} already has {', '.join(conflicts)}, not known to come from these "
            "photos and settings.",
            hint="Choose another output directory, or pass `overwrite=True`, which replaces "
            "earlier cloaks and keeps every other file.",
        )
    return outputs


def _get_default_targets(job: ProtectionJob, root: Path) -> list[Path]:
    items, suffix = job.items, job.output_format.suffix
    indices_by_subdirectory = defaultdict(list)
    for index, item in enumerate(items):
        indices_by_subdirectory[normalize_filename(str(item.subdirectory))].append(index)
    sources = [item.source for item in items]
    targets = plan_output_paths(sources, root, suffix)
    if len(indices_by_subdirectory) > 1 or items[0].subdirectory.parts:
        for indices in indices_by_subdirectory.values():
            directory = root / items[indices[0]].subdirectory
            paths = plan_output_paths([sources[index] for index in indices], directory, suffix)
            for index, path in zip(indices, paths, strict=True):
                targets[index] = path
    return targets


def _match_own_files(
    items: Sequence[PlannedImage],
    targets: Sequence[Path],
    cloaks: Mapping[str, list[ExistingCloak]],
) -> dict[int, ExistingCloak]:
    """Map item indices to their files in the target directory, whatever these are now named."""
    own_files: dict[int, ExistingCloak] = {}
    matched_paths = set()
    for requires_same_name in True, False:
        for index, (item, target) in enumerate(zip(items, targets, strict=True)):
            for cloak in cloaks[item.pixel_digest]:
                if (
                    index not in own_files
                    and cloak.match in (Match.EXACT, Match.UNPERTURBED)
                    and cloak.path
                    and cloak.path not in matched_paths
                    and _is_sibling(cloak.path, target)
                    and (cloak.path == target or not requires_same_name)
                ):
                    own_files[index] = cloak
                    matched_paths.add(cloak.path)
    return own_files


def _select_reusable_cloak(cloaks: Sequence[ExistingCloak | None]) -> ExistingCloak | None:
    for match in Match.EXACT, Match.CONVERTIBLE:
        for cloak in cloaks:
            if cloak and cloak.match is match:
                return cloak
    return None


def _find_replaceable_file(
    target: Path,
    cloaks: Iterable[ExistingCloak],
    reserved_names: set[str],
    allocated_paths: Sequence[Path],
) -> Path | None:
    """Return `target` if this package wrote it, or else one of `cloaks` that lies beside it."""
    if is_marked_file(target):
        return target
    for path in (cloak.path for cloak in cloaks if cloak.path):
        is_used = normalize_filename(str(path)) in reserved_names or path in allocated_paths
        if not is_used and _is_sibling(path, target):
            return path
    return None


def _find_free_path(target: Path, allocated_paths: Iterable[Path]) -> Path:
    siblings = [path for path in allocated_paths if path.parent == target.parent]
    names = {normalize_filename(path.name) for path in (*siblings, *target.parent.glob("*"))}
    return target.with_name(make_unique_name(target.stem, target.suffix, names))


def _is_sibling(path: Path, target: Path) -> bool:
    return (path.parent, path.suffix) == (target.parent, target.suffix)


def _describe_other_cloaks(output: PlannedOutput, cloaks: Iterable[ExistingCloak]) -> list[str]:
    """Return warnings about those of the input's `cloaks` that differ from the one in `output`."""
    warnings, locations, reusable_cloak = [], [], output.reusable_cloak
    for cloak in cloaks:
        if cloak.match is Match.UNPERTURBED:
            if cloak.path != output.target:
                warnings.append(f"{cloak.path} has no perturbation. Delete it.")
        elif cloak.path is None:
            if reusable_cloak is None:
                recorded_path = next(iter(cloak.record.paths), "a file with no recorded path")
                locations.append(f"{recorded_path} (not found)")
        elif reusable_cloak is None or cloak.record.cloak_id != reusable_cloak.record.cloak_id:
            suffix = " (replaced)" if cloak.path == output.target else ""
            locations.append(f"{cloak.path}{suffix}")
    if locations:
        warnings.append(
            f"{output.item.image.name} has an earlier, different cloak: "
            f"{', '.join(dict.fromkeys(locations))}. Post only one of them: two cloaks of a "
            "photo help to remove both."
        )
    return warnings
