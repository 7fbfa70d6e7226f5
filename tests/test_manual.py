"""The code in the README and the docs runs and prints what they say, and so does every example at a small size."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if "__main__" in path.read_text()]


def code_in(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def words(line, decimal=float):
    return [decimal(word) if re.fullmatch(r"[-+]?\d+\.\d+", word) else word for word in line.split()]


def shows(output, excerpt):
    """Its lines come in this order, with decimals within 1% for another machine's rounding. "..." is a cut."""
    printed = map(words, output.splitlines())
    stated = (words(line, lambda word: pytest.approx(float(word), rel=0.01)) for line in excerpt.splitlines())
    return all(line in printed for line in stated if line != ["..."])


@pytest.mark.parametrize("page", [page for page in PAGES if code_in(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in code_in(page):
        exec(compile(block, page, "exec"), namespace)
    output = capsys.readouterr().out
    assert "FAILED" not in output
    for excerpt in code_in(page, "text"):
        assert shows(output, excerpt), output


def test_a_stated_result_must_be_the_printed_one():
    assert shows("a 1.001\nb 2\nc", "a 1.0\n...\nc")
    assert not any(shows("a 1.001\nb 2", excerpt) for excerpt in ("a 1.1", "b 3", "b 2\na 1.0"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_runs(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(example.parent)
    monkeypatch.setattr(sys, "argv", [example.name, "--small"])
    runpy.run_path(str(example), run_name="__main__")
    output = capsys.readouterr().out
    assert output.strip() and "FAILED" not in output and not list(tmp_path.iterdir())


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere_and_every_page_is_listed():
    for page in PAGES:
        for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (linked := page.parent / target if target else page).exists(), f"{page.name} links to {target}"
            assert not heading or heading in headings(linked), f"{page.name} links to {target}#{heading}"
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])
