"""Which words of a sentence get a tooltip."""

import re

import pytest

from pages.shell.glossary import DEFINITIONS, TERM_PATTERN, build_glossary_script


@pytest.mark.parametrize(
    ("text", "expected_terms"),
    [
        ("With c = 1, the margin of x′ exceeds κ.", ["c", "margin", "x′", "κ"]),
        ("‖δ‖₂ hides gradient masking from JSMA-Z.", ["‖δ‖₂", "gradient masking", "JSMA-Z"]),
        ("A cat on mnist-distilled-100 becomes “c” or “gas mask”, says APGD-T.", []),
    ],
)
def test_whole_terms_match_but_names_do_not(text, expected_terms):
    matches = re.finditer(TERM_PATTERN, text)
    assert [match[0] for match in matches if match.lastindex] == expected_terms


def test_each_definition_has_one_group_and_the_script_has_no_tag():
    assert re.compile(TERM_PATTERN).groups == len(DEFINITIONS)
    assert "<" not in build_glossary_script()
