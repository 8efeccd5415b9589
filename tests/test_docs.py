"""The docs' links lead somewhere, and the API page lists what is offered."""

import ast
import json
import re
from dataclasses import fields
from pathlib import Path

import pytest

import tinyengine
from tinyengine.config import ENGINE_OPTIONS, SAMPLING_OPTIONS
from tinyengine.protocol import Stats

ROOT = Path(__file__).parents[1]
API_WORDS = set(
    re.findall(r"\w+", " ".join(re.findall("`.+?`", (ROOT / "docs/api.md").read_text())))
)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [heading.replace(" ", "-") for heading in headings]


def test_the_api_page_lists_every_name_and_option():
    members = [field.name for kind in (tinyengine.Completion, Stats) for field in fields(kind)]
    assert {*tinyengine.__all__, *ENGINE_OPTIONS, *SAMPLING_OPTIONS, *members} - API_WORDS == set()


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("book/*.ipynb")), ids=lambda p: p.stem)
def test_the_api_page_lists_what_a_chapter_imports(notebook):
    cells = json.loads(notebook.read_bytes())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    tree = ast.parse(re.sub(r"^show_source\(.*?\)$", "", code, flags=re.MULTILINE | re.DOTALL))
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    imported = {
        alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tinyengine")
        for alias in node.names
    }
    assert (imported & used) - API_WORDS == set()
