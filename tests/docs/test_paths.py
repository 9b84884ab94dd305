"""The files that the pages for contributors name are there."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_every_path_that_a_page_names_exists(page):
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / page).read_text(encoding="utf-8"))
    missing = [
        path for path in paths if not ((ROOT / path).exists() or (ROOT / "src/thinner" / path).exists())
    ]
    assert len(paths) > 10 and not missing
