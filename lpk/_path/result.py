"""Putting a Run together from the totals and the ledger of its steps."""

import math

import torch

from lpk._path.ledger import Books, Ledger, Options
from lpk._path.totals import Totals, grown
from lpk._ranks import Ranks
from lpk._run.run import Details, History, Run


def assemble(
    totals: Totals, ledger: Ledger | None, options: Options, method: str, weights: str, epsilon: float, ranks: Ranks
) -> Run:
    """Every rank's samples are added up. `weights` is the fingerprint of the initial weights."""
    seen = ranks.gather((totals.samples, totals.loss_range, totals.notes, totals.outputs_seen))
    samples = max(count for count, *_ in seen)
    notes = dict(sorted((item for _, _, found, _ in seen for item in found.items()), key=lambda item: -item[1]))
    self_influence, output_influence, times_seen = ranks.sum(grown(totals.per_sample, samples)[:samples]).T.clone()
    time, length, energy = totals.rows[: totals.steps].cumsum(0).T.clone()
    if ledger is None:
        books = Books.opened(time.new_zeros(0), 0)
        contributions, rows = time.new_zeros(0, samples), time.new_zeros(totals.steps, 2, 0)
    else:
        books = ledger.books
        contributions, rows = ranks.sum(ledger.contributions(samples)), books.rows[: totals.steps]
    kernel = kernels = None
    if ledger is not None and ledger.kernel is not None and ledger.kernel.total is not None:
        kernel = ledger.kernel.total.clone()
        if ledger.kernel.history is not None:
            kernels = torch.stack(ledger.kernel.history) if totals.steps else kernel[None][:0]
    other = {name: term.clone() for name, term in books.terms.items()}
    unattributed, quadrature_error = other.pop("unattributed"), other.pop("quadrature")
    complexity = length / math.sqrt(max(1, samples))
    return Run(
        initial_loss=books.initial.clone(),
        final_loss=books.current.clone(),
        contributions=contributions,
        other=other,
        unattributed=unattributed,
        kernel=kernel,
        self_influence=self_influence.contiguous(),
        times_seen=times_seen.contiguous(),
        history=History(time.contiguous(), rows[:, 0].clone(), rows[:, 1].clone(), complexity, energy.sqrt(), kernels),
        fingerprints={"weights": weights, "probes": "" if ledger is None else ledger.fingerprint},
        _details=Details(
            method=method,
            quadrature=options.quadrature,
            rtol=float(options.rtol),
            epsilon=epsilon,
            notes=notes,
            stopped=totals.stopped,
            loss_range=[min(low for _, (low, _), *_ in seen), max(high for _, (_, high), *_ in seen)],
            quadrature_error=quadrature_error,
            output_influence=output_influence.contiguous() if all(found for *_, found in seen) else None,
        ),
    )
