"""One probe's figure for each training sample, from any of the results that can be ranked."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lpk._errors import LPKError
from lpk._index import scores
from lpk._index.index import Index
from lpk._index.scores import Scores, query_of, require_all_samples
from lpk._run.run import Run
from lpk._run.selection import of_probe, probe_row, rows_drawn, subject_of
from lpk.removal._effects import SIGN, Effects

Result = Run | Effects | Scores


class ProbeFigures(NamedTuple):
    """`values` has shape (n,), and `harm` is their sign where a sample is bad for the probe, which is called `subject`.

    `wording` has the keywords with which a `Table` says what they are.
    """

    values: Tensor
    subject: str
    harm: int
    wording: dict[str, Any]


def figures_for(result: Result, probe: int | None, part: str | None = None) -> ProbeFigures:
    """The figures of a probe, or for None of the probes' mean. `part` names one of a run's parts."""
    if isinstance(result, Run):
        return ProbeFigures(*probe_row(result, probe, part), 1, {"_rows": rows_drawn(result)})
    if not isinstance(result, Effects | Scores):
        remedy = (
            "pass the result of index.query(probes)" if isinstance(result, Index) else "pass a Run, Scores or Effects"
        )
        raise LPKError(f"A result of the type {type(result).__name__} has no figures for probes; {remedy}.")
    if part is not None:
        what = "The effects of removals" if isinstance(result, Effects) else "An index's scores"
        raise LPKError(f"{what} have no parts; leave part= out.")
    status = "unverified" if result.check is None else "verified" if result.check else "FAILED its verification"
    if isinstance(result, Effects):
        wording = {"_column": "if_removed", "_unit": f"{SIGN}; {status}"}
        return ProbeFigures(of_probe(result.if_removed, probe), subject_of(result.if_removed, probe), -1, wording)
    query = query_of(result)
    remarks = [f"estimates {query.basis}, by {query.by}, which do not add up as contributions do", scores.SIGN]
    remarks += [status] if query.by == "removal" else []
    remarks += [] if query.top is None else [f"of the {query.top} highest and lowest"]
    wording = {"_column": "score", "_unit": "; ".join(remarks)}
    return ProbeFigures(_score_row(result, probe), subject_of(result.values, probe), -1, wording)


def _score_row(result: Scores, probe: int | None) -> Tensor:
    """A probe's scores, shape (n,). Under `top`, those that were not kept are 0."""
    if probe is None:
        require_all_samples(result, "probe=None, the probes' mean,")
    values, query = of_probe(result.values, probe), query_of(result)
    if query.top is None:
        return values
    if len(values) < query.samples:  # if the lowest still help, they are not the next after the highest
        values = torch.cat([values[: query.top].clamp(min=0), values[query.top :].clamp(max=0)])
    return values.new_zeros(query.samples).index_copy_(0, result.samples[probe].view(-1), values)
