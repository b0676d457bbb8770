"""The README and docs/ stay true: their Python runs, their commands parse, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from jax_ops.cli import arguments
from jax_ops.cli.tasks import TASKS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def with_marks(page):
    downloads = re.search(r'(load|from_pretrained)\("[\w-]+/', page.read_text())
    return pytest.param(page, marks=[pytest.mark.hub] if downloads else [])


@each([with_marks(page) for page in PAGES if "```python" in page.read_text()])
def test_the_python_blocks_run(page, tmp_path, monkeypatch):
    """The blocks of a page run in order, and share their names."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    blocks = [block for block in FENCED.finditer(text) if block[1] == "python"]
    assert len(blocks) == text.count("```python"), "a block is indented or not closed"
    for block in blocks:
        lines_above = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback shows the page's own line
        exec(compile(lines_above + block[2], str(page), "exec"), names)


@each([page for page in PAGES if re.search(r"^jax-ops ", page.read_text(), re.MULTILINE)])
def test_the_commands_parse(page):
    for block in FENCED.finditer(page.read_text()):
        for command in re.findall(r"(?:^|\| )jax-ops ([^|<>\n]*)", block[2].replace("\\\n", ""), re.MULTILINE):
            if "[" not in command:  # a synopsis
                assert arguments.parse(shlex.split(command, comments=True)).command in (*TASKS, "info")


def test_the_example_of_a_family_is_the_real_file():
    assert (ROOT / "jax_ops/models/families/qwen3.py").read_text() in (ROOT / "docs/adding-a-model.md").read_text()


@each(PAGES)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", re.sub(r"`[^`]*`", "", FENCED.sub("", page.read_text())))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("task", TASKS)
def test_every_flag_is_in_the_manual(task, capsys):
    with pytest.raises(SystemExit):
        arguments.parse([task, "--help"])
    flags = set(re.findall(r"\[(--[\w-]+)", capsys.readouterr().out))
    assert "--format" in flags and flags <= set(re.findall(r"`(--[\w-]+)`", (ROOT / "docs/command.md").read_text()))
