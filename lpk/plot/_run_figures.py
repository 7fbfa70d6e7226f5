"""Figures of a whole run: its losses, ledger, bound and kernel."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lpk._errors import LPKError, require_count
from lpk._run.figures import details_of
from lpk._run.run import Run
from lpk._run.selection import UNIT, causes, grouped, of_probe, probe_row, shortened
from lpk.bounds import Gap
from lpk.plot._canvas import LOWERED, RAISED, Overlay, axes_or_new, with_fonts

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_TICKS = 30


def equivalence(
    run: Run, *, count: int = 5, ax: "Axes | None" = None, label: str | None = None, **style: Any
) -> "Axes":
    """Draw the measured and predicted loss over time, for `count` probes spread evenly by their change in loss.

    `label` names the run in the legend, and `style` has matplotlib's keywords for lines.
    """
    require_count("count", count)
    time, measured, predicted = _loss_curves(run)
    order = (run.final_loss - run.initial_loss).argsort()
    shown = order[((torch.arange(count, device="cpu") + 0.5) * len(order) / count).long().unique()]
    marked = np.unique(np.linspace(0, len(time) - 1, 20).round().astype(int))
    lines = Overlay(axes_or_new(ax), label, style)
    for place, probe in enumerate(shown):
        lines.draw(time, measured[:, probe], None if place else "measured", color=f"C{place}", linewidth=1.2)
        dots: dict[str, Any] = {"linestyle": "none", "marker": "o", "fillstyle": "none", "markersize": 4.5}
        lines.draw(time[marked], predicted[marked, probe], None if place else "predicted", color=f"C{place}", **dots)
    return lines.finish(title=f"Loss of {len(shown)} of {len(order)} probes", xlabel=_time_label(run), ylabel="loss")


def residual(run: Run, *, ax: "Axes | None" = None, label: str | None = None, **style: Any) -> "Axes":
    """Draw the measured less the predicted loss over time, beside the change in loss, as norms over the probes."""
    time, measured, predicted = _loss_curves(run)
    change, error = (measured - run.initial_loss).norm(dim=1), (measured - predicted).norm(dim=1)
    lines = Overlay(ax := axes_or_new(ax), label, style)
    lines.draw(time, change, "change in loss", color="0.3", linestyle="--", linewidth=1.2)
    lines.draw(time, error, "measured − predicted", color=RAISED, linewidth=1.2)
    if change.any() or error.any():
        ax.set_yscale("log", nonpositive="mask")
    return lines.finish(title="Residual", xlabel=_time_label(run), ylabel="norm over probes (loss units)")


def ledger(run: Run, probe: int | None = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """Draw what changed a probe's loss, term by term, above the measured change. None means the probes' mean."""
    row, subject = probe_row(run, probe)
    terms = {"helpful samples": float(row.clamp(max=0).sum()), "harmful samples": float(row.clamp(min=0).sum())}
    terms |= {name: amount for name, amount in causes(run, probe).items() if name != "samples"}
    terms["measured change"] = float(of_probe(run.final_loss - run.initial_loss, probe))
    colors = [LOWERED if value < 0 else RAISED for value in terms.values()]
    ax = axes_or_new(ax)
    style.setdefault("color", [*colors[:-1], "0.3"])
    bars = ax.barh(range(len(terms)), list(terms.values()), **style)
    if "label" in style:
        ax.legend(frameon=False)
    ax.bar_label(bars, fmt="%+.3g", padding=3, fontsize="small")
    ax.set_yticks(range(len(terms)), list(terms), parse_math=False)
    ax.axvline(0, color="black", linewidth=0.6)
    ax.use_sticky_edges = False
    ax.margins(x=0.3)
    ax.set(title=f"Ledger of {subject}", xlabel=UNIT, ylim=(len(terms) - 0.4, -0.6))
    return ax


def bound(
    run: Run, gap: Any = None, *, delta: float = 0.01, ax: "Axes | None" = None, label: str | None = None, **style: Any
) -> "Axes":
    """Draw `run.bound(delta)` over time, against the measured `gap`: held-out less training loss.

    `gap` is a `Gap` or a number for the end of the run, a dict from times to those, or one for each row of the history.
    """
    confidence = run.bound(delta).confidence  # it refuses a run that has none
    time, complexity = run.history.time, run.history.complexity
    gaps = None if gap is None else _gaps(gap, time)
    values = 2 * complexity + confidence
    lines = Overlay(ax := axes_or_new(ax), label, style)
    lines.draw(time, values, f"bound at δ = {delta:g}", color=RAISED)
    lines.draw(time, 2 * complexity, "2 × complexity", color=RAISED, linestyle="--", linewidth=1)
    if gaps is not None:
        times, found, low, high = gaps
        is_curve = len(times) == len(time) > 1 and (low == high).all()
        marks: dict[str, Any] = {"linestyle": "-."} if is_curve else {"linestyle": "none", "marker": "o"}
        errors = np.stack([found - low, high - found]) if (low < high).any() else None
        lines.draw(times, found, "measured gap", errors, color=LOWERED, **marks)
    ax.update_datalim([(0, 1.3 * float(values.max()))])  # room for the legend
    if values.max() > 1:
        ax.axhline(1, color="0.5", linestyle=":", label="vacuous above 1")
    return lines.finish(title="Bound (an estimate)", xlabel=_time_label(run), ylabel="loss units")


def _gaps(gap: Any, time: Tensor) -> np.ndarray:
    """The times, values, and low and high ends of the gaps that `bound` was given, shape (4, gaps)."""
    if isinstance(gap, list | tuple) and gap and all(isinstance(pair, tuple) and len(pair) == 2 for pair in gap):
        gap = dict(gap)
    if not isinstance(gap, Mapping):
        gap = [gap] if isinstance(gap, Gap) else gap
        has_intervals = isinstance(gap, list | tuple) and any(isinstance(own, Gap) for own in gap)
        values = gap if has_intervals else torch.as_tensor(gap).detach().flatten().tolist()
        if len(values) not in (1, len(time)):
            raise LPKError(
                f"gap has {len(values)} values; pass one, one for each of the history's {len(time)} rows, or a dict "
                "from times in run.history.time to gaps."
            )
        pairs = list(zip(time[-len(values) :], values, strict=True))
    elif not (pairs := list(gap.items())):
        raise LPKError("gap is empty; pass a dict from times in run.history.time to gaps.")
    if late := [at for at, _ in pairs if not 0 <= at <= 1.01 * time[-1]]:
        raise LPKError(f"gap has the time {late[0]}, and this run ends at {time[-1]:.4g}; see run.history.time.")
    rows = [(at, *((own.value, own.low, own.high) if isinstance(own, Gap) else [own] * 3)) for at, own in pairs]
    return np.array([list(map(float, row)) for row in rows]).T


def kernel(run: Run, labels: Any = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """Draw the cosines K(z, z') / sqrt(K(z, z) K(z', z')) among the probes, ordered by `labels`, one a probe."""
    if run.kernel is None or not len(run.kernel):
        raise LPKError('This run has no kernel. Make it with probes, and with kernel="final".')
    lengths = run.kernel.diagonal().sqrt()
    cosines = (run.kernel / lengths / lengths[:, None]).nan_to_num(0)  # a probe may have no gradient at all
    if labels is not None:
        names, classes = grouped(labels, len(cosines), "labels", "probes")
        order = classes.argsort(stable=True)
        cosines = cosines[order][:, order]
    ax = axes_or_new(ax)
    style = {"cmap": "RdBu_r", "vmin": -1, "vmax": 1, **style}
    image = ax.imshow(cosines.numpy(), **style)
    ax.figure.colorbar(image, ax=ax, label="cosine (positive: mutual help)", shrink=0.9)
    axis_label = "probe" if labels is None else "probes by class"
    ax.set(title="Loss path kernel", xlabel=axis_label, ylabel=axis_label)
    if labels is None:
        ax.locator_params(integer=True)
        return ax
    sizes, every = classes.bincount(), -(-len(names) // _MOST_TICKS)
    middles = (sizes.cumsum(0) - sizes / 2 - 0.5)[::every]
    texts, font = with_fonts([shortened(name, 20) for name in names[::every]])
    texts = [shortened(text, 24) for text in texts]
    ax.set_xticks(middles, texts, rotation=90 if max(map(len, texts)) > 2 else 0, **font)
    ax.set_yticks(middles, texts, **font)
    return ax


def _loss_curves(run: Run) -> tuple[Tensor, Tensor, Tensor]:
    """Time, shape (rows,), and measured and predicted losses, shape (rows, probes), from the start of the run."""
    if not len(run.initial_loss):
        raise LPKError("This run has no probes, so it has no losses to draw. Pass probes= to the Tracker.")
    history, start = run.history, run.initial_loss[None]
    if len(history.time) and history.time[0] == 0:
        return history.time, history.loss, history.predicted_loss
    time = torch.cat([history.time.new_zeros(1), history.time])
    return time, torch.cat([start, history.loss]), torch.cat([start, history.predicted_loss])


def _time_label(run: Run) -> str:
    return "time" if details_of(run).method in ("flow", "stochastic flow") else "time (sum of learning rates)"
