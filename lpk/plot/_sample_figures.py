"""Figures of single training samples: images beside a probe, and a text coloured by its tokens' contributions."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lpk._errors import LPKError, require_count
from lpk._index.scores import Scores, query_of
from lpk._run.figures import details_of, steps_left_out
from lpk._run.run import Run
from lpk._run.selection import UNIT, listed, of_probe, rows_drawn, shortened, subject_of
from lpk.influence import explain
from lpk.influence._figures import Result, figures_for
from lpk.plot._canvas import LOWERED, RAISED, axes_or_new, with_fonts

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The characters in a line of tokens, and the width of one over the size of its font.
_COLUMNS, _CHARACTER_WIDTH = 80, 0.62
_PADDING = "<padding>"


def samples(
    run: Result,
    probe: int,
    probe_image: Any,
    images: Any,
    *,
    labels: Any = None,
    count: int = 5,
    alignment: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a probe beside the training images that `influence.explain` ranks first, for its label and against it.

    `images[i]` is training sample i's image, or a tuple that starts with it, as a Dataset gives. An image has shape
    (height, width), with or without 1 or 3 channels first or last. `labels`, one for each sample, go in the captions.
    """
    require_count("count", count)
    explanation, figures = explain(run, probe, alignment=alignment), figures_for(run, probe)
    tables = {"towards its label": (explanation.towards, LOWERED), "against its label": (explanation.against, RAISED)}
    if len(images) != (n := len(figures.values)):
        raise LPKError(f"images has {len(images)} entries; pass one for each of the {n} training samples.")
    labels = None if labels is None else listed(labels, n, "labels")
    rows = rows_drawn(run) if isinstance(run, Run) else None
    cells = [(0.0, 0.8, _picture(probe_image), figures.subject, "black")]
    for row, (table, color) in enumerate(tables.values()):
        for column, (sample, score) in enumerate(zip(table.keys[:count].tolist(), table.scores, strict=False)):
            label = "" if labels is None else f": {shortened(labels[sample], 9)}"
            caption = f"#{sample if rows is None else rows[sample]}{label}\n{score:+.3g}"
            cells.append((1.7 + 1.15 * column, 1.6 * row, _picture(images[sample]), caption, color))
    ax = axes_or_new(ax, (1.7 + 1.15 * count, 3.6))
    for left, top, picture, caption, color in cells:
        height, width = np.array(picture.shape[:2]) / max(picture.shape[:2]) / 2
        extent = (left + 0.5 - width, left + 0.5 + width, top + 0.5 + height, top + 0.5 - height)
        ax.imshow(picture, cmap="gray", vmin=0, vmax=1, extent=extent)
        ax.fill(np.take(extent, [0, 1, 1, 0]), np.take(extent, [2, 2, 3, 3]), fill=False, edgecolor=color)
        [text], font = with_fonts([caption])
        ax.text(left + 0.5, top + 1.07, text, color=color, ha="center", va="top", size="small", **font)
    for row, (name, (_, color)) in enumerate(tables.items()):
        ax.text(1.52, 1.6 * row + 0.5, name, color=color, rotation=90, ha="center", va="center", size="small")
    ax.set(xlim=(-0.1, 1.65 + 1.15 * count), ylim=(3.1, -0.1))
    basis = f": estimates {query_of(run).basis}" if isinstance(run, Scores) else ""
    if isinstance(run, Run) and alignment is None and (steps := steps_left_out(run)):
        basis = f", without the first {steps} steps"
    ax.set_title(f"Ranked by {explanation.ranked_by}{basis}", size="medium")
    ax.set_axis_off()
    return ax


def tokens(run: Run, probe: int | None, sample: int, words: Iterable[Any], *, ax: "Axes | None" = None) -> "Axes":
    """Draw a training sample's text, each token coloured by its contribution to a probe. It needs `tokens=True`.

    `words` has the text of each token, such as `[tokenizer.decode(i) for i in input_ids]`, with or without padding.
    """
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    values, table = of_probe(run.tokens(sample), probe), details_of(run).tokens
    texts, values = _lined_up(words, values, None if table is None else table.pads_left())
    texts, font = with_fonts(texts, "monospace")
    places, line, column = [], 0, 0
    for text in texts:
        line, column = (line + 1, 0) if column and column + len(text) > _COLUMNS else (line, column)
        places.append((column, line))
        column += len(text)
    ax, largest = axes_or_new(ax, (8, 1.3 + 0.25 * (line + 1))), float(values.abs().max()) or 1.0
    scale = ScalarMappable(Normalize(-largest, largest), "RdBu_r")
    size = ax.bbox.width / ax.figure.dpi * 72 / _COLUMNS / _CHARACTER_WIDTH
    for text, value, color, (column, row) in zip(texts, values, scale.to_rgba(values.numpy()), places, strict=True):
        ax.fill_between([column, column + len(text)], row + 0.08, row + 0.92, facecolor=color, edgecolor="white")
        style: dict[str, Any] = {"color": "white" if abs(value) > 0.6 * largest else "black", **font}
        ax.text(column + len(text) / 2, row + 0.5, text, size=size, ha="center", va="center", **style)
    ax.figure.colorbar(scale, ax=ax, location="bottom", label=UNIT, fraction=0.3, aspect=60, shrink=0.6)
    ax.set(xlim=(0, _COLUMNS), ylim=(line + 1, 0))
    ax.set_title(f"Contributions of sample {int(sample)} to {subject_of(run.contributions, probe)}", size="medium")
    ax.set_axis_off()
    return ax


def _lined_up(words: Iterable[Any], values: Tensor, left: bool | None) -> tuple[list[str], Tensor]:
    """Texts and values of one length. Any surplus is padding: on the `left` or, if unknown, where values hold less."""
    if isinstance(words, str):
        raise LPKError("words is one string; pass a list with the text of each token.")
    given = words.tolist() if isinstance(words, Tensor) else words
    texts = [
        "".join(c if c.isprintable() else "↵" if c == "\n" else " " for c in str(word))[:_COLUMNS] or " "
        for word in given
    ]
    if (surplus := len(values) - len(texts)) <= 0:
        return texts, F.pad(values, (-surplus, 0) if left else (0, -surplus))
    if left is None:
        left = bool(values[:surplus].abs().sum() <= values[-surplus:].abs().sum())
    padding, own = (values[:surplus], values[surplus:]) if left else (values[-surplus:], values[:-surplus])
    if not padding.any():
        return texts, own
    total = padding.sum(0, keepdim=True)
    return ([_PADDING, *texts], torch.cat([total, own])) if left else ([*texts, _PADDING], torch.cat([own, total]))


def _picture(image: Any) -> np.ndarray:
    """An image as (height, width) or (height, width, 3), stretched to [0, 1] to undo any normalization."""
    image = image[0] if isinstance(image, tuple) else image
    pixels = np.asarray(image.detach().cpu().double() if isinstance(image, Tensor) else image, dtype=np.float64)
    shape = pixels.shape
    if pixels.ndim == 3 and shape[0] in (1, 3):
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim != 2 and pixels.shape[2:] not in ((1,), (3,)):
        raise LPKError(
            f"An image has shape {shape}; it must be (height, width), with or without 1 or 3 channels. "
            "Reshape flattened images first."
        )
    return (pixels - pixels.min()) / (np.ptp(pixels) or 1)
