"""The README's examples, the table of limits, and the links between pages."""

import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import SMOLLM
from tests.engine.support import ROOT
from tests.public_api import read_record
from tests.serving import launch

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "ms": 0.001}


def test_the_readmes_examples_run(tiny_model, tmp_path, capsys):
    """As written, but for the ports and the model. The first block is what runs this test."""
    with launch(tiny_model) as launcher:
        launcher.wait_until_ready()
        page = (ROOT / "README.md").read_text().replace(SMOLLM, tiny_model)
        page = page.replace(":8080", f":{launcher.ports.openai}").replace(":8000", f":{launcher.ports.http}")
        page = page.replace(".venv/bin", str(Path(sys.executable).parent))
        _, *examples = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
        for language, code in examples:
            if language == "python":
                exec(code, {})
                printed = capsys.readouterr().out
            else:
                printed = subprocess.check_output(["bash", "-ec", code], cwd=tmp_path, text=True)
            assert printed and '"error"' not in printed, code
    assert len(examples) == 4


def test_the_table_of_limits_agrees_with_the_code():
    rows = [line.split(" | ") for line in (ROOT / "docs/limits.md").read_text().splitlines() if line.count(" | ") >= 3]
    record = read_record()
    constants = 0
    for _, default, source, *_ in rows:
        for flag in re.findall(r"^`(--\w+)`", source):
            assert flag in record["tideloop serve"] + record["tideloop bulk"]
        for name in re.findall(r"`(\w+\.[\w.]+)`", source):
            number, unit = re.match(r"([\d,]*\d) ?(\w*)", default).groups()
            assert pkgutil.resolve_name(name) == int(number.replace(",", "")) * UNITS.get(unit, 1), name
            constants += 1
    assert constants > 40


def test_the_architecture_page_matches_the_tree():
    named = set(
        re.findall(r"`((?:engine|deploy|triton_models|tests)/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text())
    )
    assert [path for path in named if not (ROOT / path).exists()] == []
    packages = [*ROOT.glob("engine/*/__init__.py"), *ROOT.glob("deploy/*/__init__.py")]
    assert {f"{package.parent.relative_to(ROOT)}/" for package in packages} - named == set()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_in_the_index_and_its_links_lead_somewhere(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
