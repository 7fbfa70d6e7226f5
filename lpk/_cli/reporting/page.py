"""The pieces of an HTML page that has no script and nothing to fetch."""

import base64
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from lpk._cli.verifying.summary import png
from lpk._storage.files import write_atomically

BEGINNING = "<!doctype html>"
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
header { border-left: .5rem solid #777; background: #f3f3f3; padding: .1rem 1.2rem }
header.passed { border-color: #1b7837; background: #eef7ee }
header.failed { border-color: #b2182b; background: #fbeeee }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ccc }
.row { display: flex; flex-wrap: wrap; gap: 1rem 2rem; align-items: flex-start }
.row > * { flex: 0 1 30rem; min-width: 0 }
img { width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
caption { text-align: left; font-weight: 600 }
th, td { text-align: left; padding: .15rem .6rem; border-bottom: 1px solid #e4e4e4 }
th { white-space: nowrap }
th:last-child, td:last-child { text-align: right; white-space: nowrap }
</style>"""


def write(title: str, parts: Iterable[str], path: Path) -> None:
    page = "\n".join([_HEAD, tag("title", title), *parts, "</html>\n"])
    write_atomically(path, page.encode(errors="replace"))  # a file's name need not be valid Unicode


def header(passed: bool | None, heading: str, lines: Iterable[str | None]) -> str:
    """The box at the top of the page, coloured by whether a check `passed`."""
    style = "" if passed is None else "passed" if passed else "failed"
    return f'<header class="{style}">{tag("h1", heading)}{"".join(tag("p", x) for x in lines if x)}</header>'


def tag(tag: str, text: object) -> str:
    """`text` inside an HTML `tag`. All text enters the page here, and is escaped."""
    return f"<{tag}>{escape(str(text))}</{tag}>"


def table(caption: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(tag("th", column) for column in columns)
    body = "".join(f"<tr>{''.join(tag('td', cell) for cell in cells)}</tr>" for cells in rows)
    return f"<table>{tag('caption', caption)}<tr>{head}</tr>{body}</table>"


def row(*parts: str) -> str:
    return f'<div class="row">{"".join(parts)}</div>'


def figure(draw: Callable[..., Any], *arguments: Any) -> str:
    from matplotlib.figure import Figure

    drawn = Figure(figsize=(5.4, 3.8), layout="constrained")
    title = draw(*arguments, ax=drawn.subplots()).get_title()
    return f'<img alt="{escape(title)}" src="data:image/png;base64,{base64.b64encode(png(drawn, dpi=130)).decode()}">'
