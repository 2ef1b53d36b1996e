from pathlib import Path

import pytest

from metacloak.errors import InputError
from metacloak.purifiers.specs import PURIFIERS, parse_chain


@pytest.mark.parametrize(
    ("text", "chain"),
    [
        ("jpeg+sr", ("jpeg", "sr")),
        (" Noisy-Upscale + JPEG ", ("noisy-upscale", "jpeg")),
        ("jpeg+jpeg", ("jpeg", "jpeg")),
        (" None", ()),
    ],
)
def test_parse_chain_keeps_order(text, chain):
    assert parse_chain(text) == chain


@pytest.mark.parametrize("text", ["", "jpg", "jpeg+", "jpeg,sr", "none+blur"])
def test_parse_chain_lists_valid_names_for_unknown_name(text):
    with pytest.raises(InputError, match=", ".join(PURIFIERS)):
        parse_chain(text)


def test_manual_has_row_for_each_purifier():
    manual = (Path(__file__).parents[2] / "docs" / "purifiers.md").read_text("utf-8")
    assert [name for name in PURIFIERS if f"| `{name}` |" not in manual] == []
