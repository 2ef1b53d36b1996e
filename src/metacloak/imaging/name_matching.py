"""Match the file names of originals to those of their protected copies."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from metacloak.files import normalize_filename

NAME_RULE = (
    "A copy must have its original's name, with any extension, or that name with a prefix or a "
    "suffix separated by _, -, . or a space, such as noisy_a.png or a_cloaked.png for a.jpg."
)
_SEPARATOR = r"[_\-. ]"


def find_copies(original_name: str, candidate_names: Iterable[str]) -> list[str]:
    """Return the `candidate_names` that `NAME_RULE` accepts as a copy of `original_name`.

    An equal stem takes precedence over a prefix, and a prefix over a suffix. Case is ignored.
    """
    stem = re.escape(_get_normalized_stem(original_name))
    stems = {name: _get_normalized_stem(name) for name in candidate_names}
    for pattern in stem, f".*{_SEPARATOR}{stem}", f"{stem}{_SEPARATOR}.*":
        matches = [name for name in stems if re.fullmatch(pattern, stems[name])]
        if matches:
            return matches
    return []


def match_copies(
    original_names: Sequence[str], candidate_names: Sequence[str]
) -> dict[str, list[str]]:
    """Return `find_copies` for each of `original_names`, without another original's only copy.

    A name is paired if its list has one entry. No candidate is paired with two originals.
    """
    paired: dict[str, list[str]] = {}
    available = list(candidate_names)
    # The longest name is the most specific: noisy_a_1 belongs to a_1 rather than to 1.
    unpaired = sorted(original_names, key=lambda name: -len(_get_normalized_stem(name)))
    while True:
        matches = {name: find_copies(name, available) for name in unpaired}
        name = next((name for name in unpaired if len(matches[name]) == 1), None)
        if name is None:
            return paired | matches
        paired[name] = matches[name]
        unpaired.remove(name)
        available.remove(matches[name][0])


def _get_normalized_stem(name: str) -> str:
    return normalize_filename(PurePath(name).stem)
