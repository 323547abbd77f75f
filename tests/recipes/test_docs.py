"""The API reference is current and complete, and the docs' links lead somewhere."""

import re

import pytest

from docs import generate_api
from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"])


def test_the_api_reference_is_generated_from_the_docstrings():
    assert generate_api.page() == (ROOT / "docs/api.md").read_text("utf-8"), "run `make docs`"


def test_every_public_name_and_argument_is_documented():
    assert generate_api.all_gaps() == []


def test_an_undocumented_argument_and_a_stale_one_are_gaps():
    def scale(x, *, factor=2):
        """Scale a tensor.

        Args:
            x: The tensor.
            by: The factor.
        """

    assert [gap.split()[-1] for gap in generate_api.gaps("scale", scale)] == ["by", "factor"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken
