"""Find the cloaks that a job's images already have, from output records and fingerprints."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from metacloak.cache import compute_digest
from metacloak.errors import InputError
from metacloak.imaging.distortion import measure_largest_change
from metacloak.imaging.metadata import read_fingerprint
from metacloak.imaging.reader import InputImage
from metacloak.imaging.writer import FORMATS, is_marked_file
from metacloak.protection.fingerprints import make_cloak_id, make_tag
from metacloak.protection.inputs import AcceptedConfig, ConfigDigests, PlannedImage, ProtectionJob
from metacloak.protection.output_records import OutputRecord, read_output_records
from metacloak.protection.verification import has_encoded_perturbation, is_same_image

MAX_SEARCH_ENTRIES = 20_000
"""The number of directory entries that are listed in search of a moved file."""
_OUTPUT_SUFFIXES = {output_format.suffix for output_format in FORMATS.values()}


class Match(Enum):
    """How an existing file relates to the requested one."""

    EXACT = auto()
    CONVERTIBLE = auto()
    """A PNG with the requested settings, except for the format."""
    UNPERTURBED = auto()
    """Recorded as a cloak, but with the pixels of the original."""
    DIFFERENT = auto()
    """A cloak with other or unknown settings, or one whose file is missing."""


class ExistingCloak(NamedTuple):
    """An output of an earlier run."""

    path: Path | None
    """None if the file is missing."""
    record: OutputRecord
    match: Match
    digests: ConfigDigests | None = None
    """Those of the accepted config that it matches, for the requested format."""


def has_intact_fingerprint(content: bytes) -> bool:
    """Return whether the file `content` has the image data for which its fingerprint was made."""
    fingerprint = read_fingerprint(content)
    return fingerprint is not None and fingerprint.startswith(make_cloak_id(content))


def find_recorded_file(file_digest: str, record: OutputRecord) -> Path | None:
    """Return the first of `record.paths` whose content still has `file_digest`."""
    return _find_by_digest(map(Path, record.paths), file_digest)


class CloakLookup:
    """One snapshot of the records and the target directories. It writes nothing."""

    def __init__(self, job: ProtectionJob, targets: Sequence[Path]) -> None:
        self._job = job
        self._records = read_output_records()
        self._items_by_target = dict(zip(targets, job.items, strict=True))
        self._items_by_pixels = {item.pixel_digest: item for item in job.items}
        self._items_by_file = {item.image.digest: item for item in job.items}

    def find_cloaks(self) -> Mapping[str, list[ExistingCloak]]:
        """Return the cloaks of each `PlannedImage.pixel_digest`, those beside the targets first."""
        cloaks: dict[str, list[ExistingCloak]] = defaultdict(list)
        unseen_records = dict(self._records)
        for path in self._list_local_files():
            content = path.read_bytes()
            unseen_records.pop(compute_digest(content), None)
            identified = self._identify_file(path, content)
            if identified:
                item, record = identified
                cloaks[item.pixel_digest].append(self._check_cloak(item, record, path))
        for file_digest, record in unseen_records.items():
            owner = self._get_owner(record)
            if owner:
                known_cloaks = cloaks[owner.pixel_digest]
                match, _ = self._match_config(owner, record)
                has_exact_cloak = any(cloak.match is Match.EXACT for cloak in known_cloaks)
                is_needed = match is not Match.DIFFERENT and not has_exact_cloak
                located_path = self._locate_file(file_digest, record, owner, search=is_needed)
                known_cloaks.append(self._check_cloak(owner, record, located_path))
        for item in self._job.items:  # an input that is itself a cloak with these settings
            own_record = self._records.get(item.image.digest)
            digests = self._find_config_digests(own_record) if own_record else None
            if own_record and own_record.pixel_digest and digests:
                own_cloak = ExistingCloak(item.source, own_record, Match.EXACT, digests)
                cloaks[item.pixel_digest].append(own_cloak)
        return cloaks

    def _list_local_files(self) -> Iterator[Path]:
        for directory in sorted({target.parent for target in self._items_by_target}):
            for path in sorted(directory.glob("[!.]*")):
                if path.suffix in _OUTPUT_SUFFIXES and is_marked_file(path):
                    yield path

    def _identify_file(
        self, path: Path, content: bytes
    ) -> tuple[PlannedImage, OutputRecord] | None:
        record = self._records.get(compute_digest(content))
        owner = self._get_owner(record) if record else None
        if record and owner:
            return owner, record
        fingerprint = read_fingerprint(content)
        if fingerprint:
            return None if record else self._match_fingerprint(fingerprint, content)
        # A legacy file whose record is lost, or whose original has since got other metadata.
        item = self._items_by_target.get(path)
        if item is None or (record and record.pixel_digest):
            return None
        try:
            original = item.image.load_pixels()
            candidate = InputImage(path, str(path)).load_pixels()
        except InputError:
            return None
        if (
            record
            and self._find_config_digests(record)
            and candidate.size == original.size
            and measure_largest_change(original, candidate) <= self._job.config.settings.radius
        ):
            return item, record
        return (item, OutputRecord()) if is_same_image(original, candidate) else None

    def _match_fingerprint(
        self, fingerprint: str, content: bytes
    ) -> tuple[PlannedImage, OutputRecord] | None:
        cloak_id, *tags = fingerprint.split("-")
        data_digest = make_cloak_id(content)
        for item in self._items_by_pixels.values():
            if make_tag(data_digest, item.pixel_digest) in tags:
                record = OutputRecord(
                    item.image.digest, pixel_digest=item.pixel_digest, cloak_id=cloak_id
                )
                for digests in chain.from_iterable(self._job.accepted_configs):
                    if make_tag(data_digest, digests.compute_pixel_origin(item)) in tags:
                        record = record._replace(
                            origin=digests.compute_file_origin(item.image.digest),
                            pixel_origin=digests.compute_pixel_origin(item),
                        )
                return item, record
        return None

    def _get_owner(self, record: OutputRecord) -> PlannedImage | None:
        by_pixels = self._items_by_pixels.get(record.pixel_digest or "")
        return self._items_by_file.get(record.photo, by_pixels)

    def _find_config_digests(self, record: OutputRecord) -> ConfigDigests | None:
        """Return the accepted digests for the requested format that `record` has, if any."""
        for digests, _ in self._job.accepted_configs:
            if record.origin == digests.compute_file_origin(record.photo):
                return digests
        return None

    def _match_config(
        self, item: PlannedImage, record: OutputRecord
    ) -> tuple[Match, AcceptedConfig | None]:
        pixel_origin, origin = record.pixel_origin, record.origin
        for config in self._job.accepted_configs:
            for match, digests in zip((Match.EXACT, Match.CONVERTIBLE), config, strict=True):
                if pixel_origin == digests.compute_pixel_origin(item):
                    return match, config
                if origin == digests.compute_file_origin(record.photo):
                    return match, config
        return Match.DIFFERENT, None

    def _check_cloak(
        self, item: PlannedImage, record: OutputRecord, path: Path | None
    ) -> ExistingCloak:
        """Classify a file. Legacy files were not verified when they were written."""
        match, config = self._match_config(item, record)
        if path is None or config is None:
            return ExistingCloak(path, record, Match.DIFFERENT)
        if not record.pixel_digest:
            content, is_exact = path.read_bytes(), match is Match.EXACT
            digests = config.digests if is_exact else config.lossless_digests
            record = record._replace(
                pixel_digest=item.pixel_digest,
                pixel_origin=digests.compute_pixel_origin(item),
                cloak_id=make_cloak_id(content),
            )
            file_format = self._job.output_format if is_exact else FORMATS["png"]
            if not has_encoded_perturbation(item.image.load_pixels(), content, file_format):
                match = Match.UNPERTURBED
        return ExistingCloak(path, record, match, config.digests)

    def _locate_file(
        self, file_digest: str, record: OutputRecord, item: PlannedImage, search: bool
    ) -> Path | None:
        """Try the recorded paths and then, if `search`, nearby files of the same size or name."""
        path = find_recorded_file(file_digest, record)
        if path or not search:
            return path
        stems = {target.stem for target, owner in self._items_by_target.items() if owner is item}
        if item.source:
            stems.add(item.source.stem)
        candidates = (
            path
            for path, byte_count in self._nearby_files.items()
            if byte_count == record.byte_count or (not record.byte_count and path.stem in stems)
        )
        return _find_by_digest(candidates, file_digest)

    @cached_property
    def _nearby_files(self) -> dict[Path, int]:
        """The sizes of image files under the parents of the output and input directories."""
        paths = [*self._items_by_target, *filter(None, (item.source for item in self._job.items))]
        for record in filter(self._get_owner, self._records.values()):
            paths += map(Path, record.paths)
        roots = dict.fromkeys(path.parent.resolve().parent for path in paths)
        byte_counts = {}
        for entry in islice(_scan_breadth_first(roots), MAX_SEARCH_ENTRIES):
            if Path(entry).suffix in _OUTPUT_SUFFIXES:
                with suppress(OSError):
                    byte_counts[Path(entry)] = entry.stat().st_size
        return byte_counts


def _find_by_digest(paths: Iterable[Path], file_digest: str) -> Path | None:
    for path in paths:
        with suppress(OSError):
            if is_marked_file(path) and compute_digest(path.read_bytes()) == file_digest:
                return path
    return None


def _scan_breadth_first(roots: Iterable[Path]) -> Iterator[os.DirEntry[str]]:
    queue, visited = deque(roots), set()
    while queue:
        directory = queue.popleft()
        if directory in visited:
            continue
        visited.add(directory)
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                if not entry.name.startswith("."):
                    yield entry
                    if entry.is_dir(follow_symlinks=False):
                        queue.append(Path(entry))
