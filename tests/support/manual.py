"""The README and the pages of docs/, and the blocks of code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks_of(page):
    """The language and the text of each."""
    return re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```$", page.read_text())
