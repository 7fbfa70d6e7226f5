"""Figures of a whole run: its losses, ledger, bound and kernel."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lpk._errors import LPKError, require_count
from lpk._run.bound import confidence_term
from lpk._run.figures import details_of
from lpk._run.run import Run
from lpk._run.selection import UNIT, causes, grouped, of_probe, probe_row, shortened
from lpk.plot._canvas import LOWERED, RAISED, axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_TICKS = 30


def equivalence(run: Run, *, count: int = 5, ax: "Axes | None" = None) -> "Axes":
    """The measured and the predicted loss over time, for `count` probes spread evenly by their change in loss."""
    require_count("count", count)
    time, measured, predicted = _course(run)
    order = (run.final_loss - run.initial_loss).argsort()
    shown = order[((torch.arange(count, device="cpu") + 0.5) * len(order) / count).long().unique()]
    marked = np.unique(np.linspace(0, len(time) - 1, 20).round().astype(int))
    ax = axes(ax)
    for place, probe in enumerate(shown):
        ax.plot(time, measured[:, probe], color=f"C{place}", linewidth=1.2, label=None if place else "measured")
        dots: dict[str, Any] = {"color": f"C{place}", "fillstyle": "none", "markersize": 4.5}
        ax.plot(time[marked], predicted[marked, probe], "o", label=None if place else "predicted", **dots)
    ax.set(title=f"Loss of {len(shown)} of {len(order)} probes", xlabel=_time_label(run), ylabel="loss")
    ax.legend(fontsize="small", frameon=False)
    return ax


def residual(run: Run, *, ax: "Axes | None" = None) -> "Axes":
    """The measured less the predicted loss over time, beside the change in loss, as norms over the probes."""
    time, measured, predicted = _course(run)
    ax = axes(ax)
    curves = {"change in loss": measured - run.initial_loss, "measured − predicted": measured - predicted}
    for (name, values), color in zip(curves.items(), ("0.3", RAISED), strict=True):
        ax.plot(time, values.norm(dim=1), color=color, linewidth=1.2, label=name)
    if any(values.any() for values in curves.values()):
        ax.set_yscale("log", nonpositive="mask")
    ax.set(title="Residual", xlabel=_time_label(run), ylabel="norm over probes (loss units)")
    ax.legend(fontsize="small", frameon=False)
    return ax


def ledger(run: Run, probe: int | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """What changed a probe's loss, term by term, above the measured change. None means the probes' mean loss."""
    row, subject = probe_row(run, probe)
    terms = {"helpful samples": float(row.clamp(max=0).sum()), "harmful samples": float(row.clamp(min=0).sum())}
    terms |= {name: amount for name, amount in causes(run, probe).items() if name != "samples"}
    terms["measured change"] = float(of_probe(run.final_loss - run.initial_loss, probe))
    colors = [LOWERED if value < 0 else RAISED for value in terms.values()]
    ax = axes(ax)
    bars = ax.barh(range(len(terms)), list(terms.values()), color=[*colors[:-1], "0.3"])
    ax.bar_label(bars, fmt="%+.3g", padding=3, fontsize="small")
    ax.set_yticks(range(len(terms)), list(terms), parse_math=False)
    ax.axvline(0, color="black", linewidth=0.6)
    ax.use_sticky_edges = False
    ax.margins(x=0.3)
    ax.set(title=f"Ledger of {subject}", xlabel=UNIT, ylim=(len(terms) - 0.4, -0.6))
    return ax


def bound(run: Run, gap: Any = None, *, delta: float = 0.01, ax: "Axes | None" = None) -> "Axes":
    """`run.bound(delta)` over time, against the measured `gap`: held-out less training loss.

    `gap` is one number, for the end of the run, or one for each row of the history.
    """
    run.bound(delta)  # it refuses a run that has none
    time, complexity = run.history.time, run.history.complexity
    if gap is not None:
        gap = torch.as_tensor(gap, device="cpu").detach().flatten()
        if len(gap) not in (1, len(time)):
            raise LPKError(f"gap has {len(gap)} values; pass one, or one for each of the history's {len(time)} rows.")
    values = 2 * complexity + confidence_term(delta, len(run.times_seen))
    ax = axes(ax)
    ax.plot(time, values, color=RAISED, label=f"bound at δ = {delta:g}")
    ax.plot(time, 2 * complexity, "--", color=RAISED, linewidth=1, label="2 × complexity")
    if gap is not None:
        ax.plot(time[-len(gap) :], gap, "o" if len(gap) == 1 else "-", color=LOWERED, label="measured gap")
    ax.update_datalim([(0, 1.3 * float(values.max()))])  # room for the legend
    if values.max() > 1:
        ax.axhline(1, color="0.5", linestyle=":", label="vacuous above 1")
    ax.set(title="Bound (an estimate)", xlabel=_time_label(run), ylabel="loss units")
    ax.legend(fontsize="small", frameon=False)
    return ax


def kernel(run: Run, labels: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """The cosines K(z, z') / sqrt(K(z, z) K(z', z')) among the probes, ordered by `labels`, one for each probe."""
    if run.kernel is None or not len(run.kernel):
        raise LPKError('This run has no kernel. Make it with probes, and with kernel="final".')
    lengths = run.kernel.diagonal().sqrt()
    cosines = (run.kernel / lengths / lengths[:, None]).nan_to_num(0)  # a probe may have no gradient at all
    if labels is not None:
        names, classes = grouped(labels, len(cosines), "labels", "probes")
        order = classes.argsort(stable=True)
        cosines = cosines[order][:, order]
    ax = axes(ax)
    image = ax.imshow(cosines.numpy(), cmap="RdBu_r", vmin=-1, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="cosine (positive: mutual help)", shrink=0.9)
    axis_label = "probe" if labels is None else "probes by class"
    ax.set(title="Loss path kernel", xlabel=axis_label, ylabel=axis_label)
    if labels is None:
        ax.locator_params(integer=True)
        return ax
    sizes, every = classes.bincount(), -(-len(names) // _MOST_TICKS)
    middles, texts = (sizes.cumsum(0) - sizes / 2 - 0.5)[::every], [shortened(name, 20) for name in names[::every]]
    ax.set_xticks(middles, texts, parse_math=False, rotation=90 if max(map(len, texts)) > 2 else 0)
    ax.set_yticks(middles, texts, parse_math=False)
    return ax


def _course(run: Run) -> tuple[Tensor, Tensor, Tensor]:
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
