"""The axes and colours that all figures share."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LOWERED, RAISED = "#2166ac", "#b2182b"


def axes(ax: "Axes | None", size: tuple[float, float] = (5.5, 4)) -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="constrained")[1]
