"""The `python` blocks of each page run, top to bottom, as one script. Fragments are fenced as `py`."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_each_page_runs(page):
    Path("page.py").write_text("\n".join(BLOCK.findall(page.read_text())))
    runpy.run_path("page.py", run_name="__main__")
