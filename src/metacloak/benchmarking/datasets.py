"""Select a benchmark's subjects from a data set, or generate them for a miniature."""

from collections.abc import Sequence
from pathlib import Path

from metacloak.benchmarking.config import (
    DEFAULT_GENERATED_SUBJECT_COUNT,
    DEFAULT_SUBJECT_COUNT,
    BenchConfig,
)
from metacloak.benchmarking.dataset_layouts import (
    SubjectSource,
    find_subject_sources,
    read_subject_classes,
)
from metacloak.benchmarking.splits import (
    IMAGES_PER_SPLIT,
    MAX_IMAGE_COUNT,
    read_splits,
    shuffle_names,
    split_images,
)
from metacloak.config.fields import DEFAULT_CLASS_NAME
from metacloak.config.victims import make_sampling_prompts
from metacloak.errors import InputError
from metacloak.evaluation.subject import Subject
from metacloak.imaging.discovery import list_icloud_placeholders
from metacloak.imaging.reader import InputImage
from metacloak.mini import portraits

_FIRST_GENERATED_SEED = 201
_PROMPT_COUNT = 2
_MAX_LISTED_NAMES = 10


def select_subjects(
    config: BenchConfig, output_directory: Path, miniature: bool, resolution: int
) -> tuple[list[Subject], list[str]]:
    """Return the subjects, and notes on their selection.

    Args:
        config: Its `data`, `subjects`, `count`, `class_name` and `seed` determine the selection.
        output_directory: Is not a subject, even if it is inside the data set.
        miniature: Whether subjects may be generated in the absence of a data set.
        resolution: The side length of generated images.
    """
    if config.data:
        return _read_subjects(Path(config.data).expanduser(), output_directory, config)
    if not miniature:
        raise InputError("`data` is required.", hint="Or try the suite with `model='mini'`.")
    if config.class_name != DEFAULT_CLASS_NAME:
        raise InputError("The generated subjects are persons.", hint="Give others with `data`.")
    return _generate_subjects(config.subjects, config.count, resolution), []


def _generate_subjects(names: Sequence[str], count: int | None, resolution: int) -> list[Subject]:
    """Draw the subjects whose seeds are `names`, or else `count` subjects."""
    for name in names:
        if not name.isdecimal():
            raise InputError(f"Without `data`, `subjects` must be numbers, got {name!r}.")
    end_seed = _FIRST_GENERATED_SEED + (count or DEFAULT_GENERATED_SUBJECT_COUNT)
    subjects = []
    for seed in dict.fromkeys(map(int, names)) or range(_FIRST_GENERATED_SEED, end_seed):
        pixels = portraits.subject(seed, MAX_IMAGE_COUNT, resolution)
        images = [InputImage(image, f"{number}.png") for number, image in enumerate(pixels, 1)]
        prompts = make_sampling_prompts(DEFAULT_CLASS_NAME)
        subjects.append(Subject(str(seed), DEFAULT_CLASS_NAME, prompts, *split_images(images)))
    return subjects


def _read_subjects(
    data_directory: Path, output_directory: Path, config: BenchConfig
) -> tuple[list[Subject], list[str]]:
    sources = find_subject_sources(data_directory, output_directory)
    requested_names = set(config.subjects)
    unknown_names = requested_names - sources.keys()
    if unknown_names:
        raise InputError(f"{data_directory} has no subject {min(unknown_names)!r}.")
    classes = read_subject_classes(data_directory)
    requested_count = len(requested_names) or config.count or DEFAULT_SUBJECT_COUNT
    min_image_count = IMAGES_PER_SPLIT
    if len(sources) > DEFAULT_SUBJECT_COUNT and not requested_names and not classes:
        min_image_count = 2 * IMAGES_PER_SPLIT

    subjects: list[Subject] = []
    skipped_names = []
    for name in shuffle_names(requested_names or sources, config.seed):
        if len(subjects) == requested_count:
            break
        try:
            splits = read_splits(sources[name], min_image_count, config.seed)
        except InputError as error:
            raise InputError(f"Subject {name}: {error.message}", hint=error.hint) from error
        if splits is None:
            skipped_names.append(name)
            continue
        class_name, prompts = config.class_name, make_sampling_prompts(config.class_name)
        if name in classes:
            class_name = classes[name].name
            templates = shuffle_names(classes[name].prompt_templates, config.seed, name)
            prompts = [template.format("sks", class_name) for template in templates[:_PROMPT_COUNT]]
        subjects.append(Subject(name, class_name, prompts, *splits))

    listed_names = ", ".join(sorted(skipped_names)[:_MAX_LISTED_NAMES])
    skip_reason = f"fewer than {min_image_count} distinct images: {listed_names}"
    if not subjects or (requested_names and skipped_names):
        raise InputError(f"In {data_directory}, these subjects have {skip_reason}.")
    notes = []
    if skipped_names:
        notes.append(f"{len(skipped_names)} subjects were skipped for having {skip_reason}.")
    if config.count and len(subjects) < config.count and not requested_names:
        notes.append(f"{config.count} subjects were requested, but only {len(subjects)} exist.")
    for name in sorted([*skipped_names, *(subject.name for subject in subjects)]):
        placeholder_count = _count_icloud_placeholders(sources[name])
        if placeholder_count:
            notes.append(f"Subject {name}: {placeholder_count} iCloud placeholders were skipped.")
    return sorted(subjects, key=lambda subject: subject.name), notes


def _count_icloud_placeholders(source: SubjectSource) -> int:
    if not isinstance(source, Path):
        return 0
    directories = [source, *source.glob("set_[ABC]/")]
    return sum(len(list_icloud_placeholders(directory)) for directory in directories)
