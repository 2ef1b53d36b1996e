"""Classify the subject by its class name."""

import re

_PEOPLE = frozenset(
    {"person", "people", "human", "face", "portrait", "selfie", "adult", "teen", "teenager"}
    | {"man", "men", "male", "guy", "gentleman", "boy", "woman", "women", "female", "lady", "girl"}
    | {"child", "children", "kid", "toddler", "baby", "infant"}
    | {"kids", "boys", "girls", "babies", "ladies", "family", "couple", "friend", "student"}
    | {"mother", "father", "mom", "dad", "son", "daughter", "sister", "brother", "wife", "husband"}
    | {"grandmother", "grandfather", "bride", "groom", "actor", "actress", "singer", "athlete"}
)
_PREPOSITIONS = re.compile(r"\s(?:with|in|wearing)\s")


def is_person(class_name: str) -> bool:
    """Whether the class's head noun is a human: "Young woman" is, "baby elephant" is not."""
    words = re.findall(r"[a-z]+", _PREPOSITIONS.split(class_name.lower())[0])
    return bool(words) and words[-1] in _PEOPLE
