"""The axes, colours, legend and fonts that all figures share."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LOWERED, RAISED = "#2166ac", "#b2182b"


def axes_or_new(ax: "Axes | None", size: tuple[float, float] = (5.5, 4)) -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="constrained")[1]


class Overlay:
    """Draws one run's lines, on axes that may show other runs. `style` has matplotlib's keywords for lines.

    A run that is alone and has no label keeps each figure's own colours. Any other has one colour for all its lines.
    Each line gets two attributes for later calls: `lpk_run`, its run's number from 1, and `lpk_own_colours`.
    """

    def __init__(self, ax: "Axes", label: str | None, style: dict[str, Any]) -> None:
        from matplotlib import cbook, colors, rcParams
        from matplotlib.lines import Line2D

        self._ax, self._style = ax, cbook.normalize_kwargs(style, Line2D)
        earlier: list[Any] = [line for line in ax.lines if hasattr(line, "lpk_run")]
        for line in earlier:
            if line.lpk_own_colours:  # its run is no longer alone
                text, line.lpk_own_colours = str(line.get_label()), False
                line.set(color="C0", label=text if text.startswith("_") else f"run 1: {text}")
        self._number = 1 + len({line.lpk_run for line in earlier})
        self._label = f"run {self._number}" if label is None and earlier else label
        if self._label is not None:
            taken = {colors.to_hex(line.get_color()) for line in ax.lines}
            cycle = [*rcParams["axes.prop_cycle"].by_key().get("color", []), "black"]
            self._style.setdefault("color", next((own for own in cycle if colors.to_hex(own) not in taken), "black"))

    def draw(self, x: Any, y: Any, meaning: str | None, yerr: Any = None, **own: Any) -> None:
        """Draw a line, with its `meaning` in the legend. The run's style overrides `own`, but for dashes and marks."""
        kept: dict[str, Any] = {key: own[key] for key in ("linestyle", "marker") if key in own}  # they tell lines apart
        label = meaning and (meaning if self._label is None else f"{self._label}: {meaning}")
        style: dict[str, Any] = {"label": label, **own, **self._style, **kept}
        line: Any = self._ax.plot(x, y, **style)[0]
        line.lpk_run, line.lpk_own_colours = self._number, "color" not in self._style
        if yerr is not None:
            self._ax.errorbar(x, y, yerr, fmt="none", ecolor=line.get_color(), capsize=3)

    def finish(self, **labels: str) -> "Axes":
        """Set the title and the axis `labels`, draw the legend of all runs, and return the axes."""
        self._ax.set(**labels)
        handles, texts = self._ax.get_legend_handles_labels()
        texts, font = with_fonts(texts)
        entries = dict(zip(texts, handles, strict=True))  # one for each text
        legend = self._ax.legend([*entries.values()], [*entries], fontsize="small", frameon=False)
        for text in legend.get_texts():
            text.set_fontfamily(font["family"])
        return self._ax


@functools.cache
def _characters(path: str) -> frozenset[int]:
    from matplotlib import font_manager

    return frozenset(font_manager.get_font(path).get_charmap())


def with_fonts(texts: Sequence[str], family: str | None = None) -> tuple[list[str], dict[str, Any]]:
    """Users' texts, and keywords for fonts that can draw them. A character that no font has becomes its code."""
    from matplotlib import font_manager, rcParams

    families = list(rcParams["font.family"]) if family is None else [family]
    first = font_manager.findfont(font_manager.FontProperties(family=families))
    lacking = {ord(character) for text in texts for character in text if character != "\n"} - _characters(first)
    for font in font_manager.fontManager.ttflist:
        if not lacking:
            break
        if "Last Resort" not in font.name and lacking & _characters(font.fname):
            families.append(font.name)
            lacking -= _characters(font_manager.findfont(font_manager.FontProperties(family=[font.name])))
    codes = {number: f"<{number:X}>" for number in lacking}
    return [text.translate(codes) for text in texts], {"family": families, "parse_math": False}
