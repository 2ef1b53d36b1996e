"""Find the subjects of a data set: subdirectories, CelebA-HQ or the DreamBooth data set."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from metacloak.errors import InputError
from metacloak.imaging.discovery import find_subject_directories

SubjectSource = Path | list[Path]
"""A subject's directory, or its image files."""

TRAINING_SET_NAME = "set_B"
_CELEBA_MAPPING_FILENAME = "CelebA-HQ-to-CelebA-mapping.txt"
_CELEBA_IDENTITY_FILENAME = "identity_CelebA.txt"
_DREAMBOOTH_FILENAME = "prompts_and_classes.txt"
_LIVE_CLASS_NAMES = "cat", "dog"


class SubjectClass(NamedTuple):
    name: str
    prompt_templates: list[str]
    """Format strings that take the identifier token and the class name."""


def find_subject_sources(
    data_directory: Path, output_directory: Path
) -> Mapping[str, SubjectSource]:
    """Return the source of each subject in `data_directory`, ignoring `output_directory`."""
    if (data_directory / _CELEBA_MAPPING_FILENAME).is_file():
        return _group_celeba_images(data_directory)
    if (data_directory / TRAINING_SET_NAME).is_dir():
        return {data_directory.name: data_directory}
    directories, _ = find_subject_directories(data_directory, output_directory)
    return directories


def read_subject_classes(data_directory: Path) -> dict[str, SubjectClass]:
    """Return each subject's class if `data_directory` is the DreamBooth data set, or else {}."""
    path = data_directory / _DREAMBOOTH_FILENAME
    if not os.path.lexists(path):
        return {}
    text = _read_text(path)
    sections = text.split("Live Subject Prompts")
    template_lists = [re.findall(r"'(.*?)'\.format", section) for section in sections]
    if len(template_lists) != 2 or min(map(len, template_lists)) < 2:
        raise InputError(f"{path} does not have the DreamBooth data set's two lists of prompts.")
    object_templates, live_templates = template_lists
    classes = {}
    for subject_name, class_name in re.findall(r"^(\w+),([\w ]+?)\s*$", text, re.MULTILINE):
        templates = live_templates if class_name in _LIVE_CLASS_NAMES else object_templates
        classes[subject_name] = SubjectClass(class_name, templates)
    return classes


def _group_celeba_images(data_directory: Path) -> dict[str, list[Path]]:
    """Group CelebA-HQ's one directory of images by the identities of their CelebA originals."""
    identity_path = data_directory / _CELEBA_IDENTITY_FILENAME
    if not identity_path.is_file():
        raise InputError(
            f"{data_directory} is CelebA-HQ, but has no {_CELEBA_IDENTITY_FILENAME}.",
            hint=f"Copy that file from CelebA into the directory of {_CELEBA_MAPPING_FILENAME}.",
        )
    identities = dict(re.findall(r"(\S+\.jpg)\s+(\d+)", _read_text(identity_path)))
    mapping_text = _read_text(data_directory / _CELEBA_MAPPING_FILENAME)
    image_paths = defaultdict(list)
    for index, original_name in re.findall(r"(\d+)\s+\d+\s+(\S+\.jpg)", mapping_text):
        if original_name not in identities:
            raise InputError(f"{identity_path} has no entry for {original_name}.")
        path = data_directory / "CelebA-HQ-img" / f"{index}.jpg"
        image_paths[identities[original_name]].append(path)
    return dict(image_paths)


def _read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 text, with or without a byte order mark."""
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "replace")
    return "\n".join(text.splitlines())
