from pathlib import Path

import pytest

from docs import reference


@pytest.mark.parametrize("file", reference.PAGES)
def test_the_page_matches_the_code(file):
    page = Path(reference.__file__).with_name(file).read_text(encoding="utf-8")
    assert page == reference.PAGES[file](), "Run `python -m docs.reference`, and read the diff."
