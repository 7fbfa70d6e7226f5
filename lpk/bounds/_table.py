"""Bounds and the measured gap side by side."""

from lpk._errors import LPKError
from lpk._run.bound import Bound
from lpk.bounds._baselines import Baseline
from lpk.bounds._chord import ChordBound
from lpk.bounds._gap import Gap


def table(*results: Gap | Bound | Baseline) -> str:
    """One line for each result, in the order given, with what its value can be taken for."""
    rows = [("", "value", ""), *map(_row, results)]
    width = max(len(name) for name, _, _ in rows)
    return "\n".join(f"{name:{width}}  {value:>10}  {remark}".rstrip() for name, value, remark in rows)


def _row(result: object) -> tuple[str, str, str]:
    if isinstance(result, Gap):
        interval = f"{100 * (1 - result.delta):g}% interval {result.low:.3g} to {result.high:.3g}"
        return "held-out gap", f"{result.value:.4g}", f"measured; {interval}"
    if isinstance(result, Bound):
        remarks = [f"estimate; 2 x {result.complexity:.3g} + {result.confidence:.3g}"]
        if isinstance(result, ChordBound):
            verdict = "" if result.vacuous or result.loss_bound < 1 else ", which is vacuous"
            remarks.append(f"with the training loss {result.loss_bound:.3g}{verdict}")
        if result.assumptions_not_met:
            remarks.append(f"assumptions not met: {len(result.assumptions_not_met)}")
    elif isinstance(result, Baseline):
        remarks = [f"omits {result.omits}"]
    else:
        raise LPKError(f"table got a {type(result).__name__}; pass bounds and gaps as separate arguments.")
    return result.method, f"{result.value:.4g}", "; ".join(remarks if result.value < 1 else [*remarks, "vacuous"])
