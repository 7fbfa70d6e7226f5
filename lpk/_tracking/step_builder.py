"""Making the record of a step from the batches' shares, what was read from the optimizer, and the model's changes."""

import math
from dataclasses import replace
from functools import reduce
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from lpk._errors import NotFinite
from lpk._gradients.engine import Engine
from lpk._optimizers.matrices import SymmetricMap, applied
from lpk._optimizers.preconditioner import Preconditioner, product
from lpk._optimizers.reader import OptimizerReader, OptimizerUpdate
from lpk._path.step_record import ModelChanges, StepRecord, StepSummary
from lpk._ranks import Ranks
from lpk._tracking.capture.accumulation import Accumulation
from lpk._tracking.checks.gradient_check import GradientComparison, Reconciliation, piece_norms
from lpk._tracking.checks.loss_weights import LossWeights
from lpk._tracking.checks.rounding import StepRounding
from lpk._tracking.checks.share_norms import ShareNorms, Sketcher, diagonals_of, share_sums, to_host
from lpk._weights import Metric, Weights, summed_by_name

# What the batches may have shown of the reason why a gradient is unattributed, surest first.
_GRADIENT_CAUSES = ("after_mean", "coupled", "head", "rows")


class StepBuilder:
    """Builds each step's record, on every rank. `delta` is how far the last one moved the weights, flattened."""

    def __init__(self, engine: Engine, reader: OptimizerReader, ranks: Ranks) -> None:
        self._model, self._max_elements, self._ranks = engine.model, engine.max_elements, ranks
        self._is_sgd = all(isinstance(optimizer, torch.optim.SGD) for optimizer in reader.optimizers)
        self._reader, self._sketcher = reader, Sketcher(engine.model, engine.max_elements)
        self.delta: Weights = {}

    def build(
        self, batches: Accumulation, updates: list[OptimizerUpdate], changes: ModelChanges, start: Weights, samples: int
    ) -> tuple[StepRecord, Reconciliation]:
        """The record of a step from the weights `start`, and how its shares give its gradient. Raises NotFinite."""
        self.delta = delta = changes.since(start, self.delta)
        gradient = {name: grad for update in updates for name, grad in update.gradient.items()}
        preconditioner, world = reduce(Preconditioner.beside, [own.preconditioner for own in updates]), self._ranks.size
        rates = preconditioner.metric()
        metric = dict.fromkeys(gradient, 0.0) | {name: rate for name, rate in rates.items() if name in gradient}
        diagonals, count = diagonals_of(metric), len(metric)
        weights = LossWeights.joined(list(batches.weights))
        inverse_weights = weights.inverse()

        # One transfer from the device, and one sum over ranks, for all that the step's figures and checks need.
        pieces = self._sketcher.sketch(gradient)
        matrix = preconditioner.matrix
        squares = [torch.stack([move @ move for move in delta.values()]), _squares(gradient, diagonals, matrix)]
        norms = self._sketcher.measure(batches.shares, metric, [*pieces, *squares])
        found_sketch, squared_moves = norms.others[: norms.sketch.size], norms.others[norms.sketch.size : -count]
        squared_move, energies = squared_moves.sum(), norms.others[-count:]
        squared_gradients, known = norms.plain.sum(0) @ inverse_weights**2, weights.known()
        scalars = [squared_gradients, known, weights.mean() * known / world, weights.losses.sum()]
        summed = np.concatenate([scalars, norms.plain.sum(1) / world**2, norms.sketch / world])
        if world > 1:
            summed = self._ranks.sum(torch.from_numpy(summed)).numpy()
        if not math.isfinite(summed.sum() + found_sketch.sum() + squared_move):
            raise NotFinite
        squared_gradients, known, total_weight, _ = summed[: (first := len(scalars))]
        squared_shares, expected_sketch = summed[first : first + count], summed[first + count :]

        comparison = GradientComparison(list(metric), np.sqrt(squared_shares), batches.epsilon)
        lengths = np.array([piece.shape[0] for piece in pieces])
        penalty, rounding = updates[0].penalty, StepRounding.of(batches, gradient, self._sketcher, self._ranks)
        as_summed, sum_errors = expected_sketch, Weights()
        if rounding is not None and (sum_errors := rounding.sum_errors):
            as_summed = expected_sketch + rounding.sketch_of_sum_errors(metric, lengths)
        if penalty or (outcome := comparison.by_sketches(as_summed, found_sketch, lengths, gradient)) is None:
            sums = summed_by_name([*share_sums(batches.shares, gradient, self._ranks).items(), *sum_errors.items()])
            outcome = comparison.by_sums(sums, gradient, penalty, batches.unclipped)
        if diagonals:
            cancelled = compress(metric, comparison.cancel(piece_norms(expected_sketch, lengths), surely=True))
            outcome.set_aside([name for name in cancelled if name in diagonals])
        factors = {name: own if world == 1 else own / world for name, own in outcome.factors.items()}
        kept = Weights()
        if rounding is not None:
            later = {name: rate for own in updates for name, rate in self._reader.later_rates(own, start).items()}
            sketches = dict(zip(metric, torch.from_numpy(expected_sketch).split(lengths.tolist()), strict=True))
            kept = rounding.set_aside(outcome, metric | later, sketches)

        loss_scale = abs(outcome.common * total_weight)  # the optimizer's gradient over that of the mean loss
        if outcome.gradients.keys() - {"samples", "rounding"}:
            energies = to_host([_squares(gradient | outcome.gradients["samples"], diagonals, matrix)])
        is_credited = [name in outcome.factors for name in metric]
        energy = energies[is_credited] @ norms.scalars[is_credited]
        if masked := {name: product(metric[name], mask) for name, mask in kept.items()}:
            weighted = norms.weighted.copy()
            weighted[[name in masked for name in metric]] = self._sketcher.measure(batches.shares, masked).weighted
            metric, norms = metric | masked, replace(norms, weighted=weighted)
        influence = self._influence(batches, metric, norms, factors, matrix)
        factors |= {name: product(factors[name], mask) for name, mask in kept.items()}
        summary = StepSummary(
            ids=torch.cat([batch.ids for batch in batches.batches]),
            self_influence=torch.from_numpy(influence * inverse_weights),
            output_influence=torch.from_numpy(weights.own**2) if weights.at_output else None,
            time=max([update.time for update in updates]),
            length=math.sqrt(squared_move * squared_gradients / max(known, 1)),
            energy=float(energy / loss_scale) if loss_scale else 0.0,
            loss_range=[float(weights.losses.min()), float(weights.losses.max())],
            notes=self._notes(preconditioner, outcome, weights.same_loss(batches.epsilon), batches.notes),
            audit=batches.audit_result(),
            losses=torch.from_numpy(weights.own_losses()),
        )
        found = {name: m for own in updates for name, m in own.momentum_found.items() if name in preconditioner.carries}
        shares = batches.shares if batches.by_token is None else batches.by_token
        record = StepRecord(summary, changes, shares, factors, outcome.gradients, preconditioner, found, samples)
        return record, outcome

    def _influence(
        self, batches: Accumulation, metric: Metric, norms: ShareNorms, factors: Metric, matrix: SymmetricMap | None
    ) -> np.ndarray:
        """Each share's squared norm under the optimizer's metric, times its factor."""
        if diagonals_of(factors):
            clamped = {name: product(diagonal, factors.get(name, 0.0)) for name, diagonal in metric.items()}
            weighted = np.abs(self._sketcher.measure(batches.shares, clamped).weighted)
        else:
            weighted = np.abs(np.array([factors.get(name, 0.0) for name in metric]))[:, None] * norms.weighted
        if matrix is None:
            return weighted.sum(0)
        definite, mapped = matrix.absolute(), [name for name in metric if name in matrix.names]
        own = {name: product(metric[name], factors.get(name, 0.0)) for name in mapped}
        found = [definite.apply(s.gradients).paired(s.gradients, own, self._max_elements) for s in batches.shares]
        return weighted[[name not in own for name in metric]].sum(0) + torch.cat(found).abs().numpy()

    def _notes(
        self, preconditioner: Preconditioner, outcome: Reconciliation, same_loss: bool, noticed: frozenset[str]
    ) -> list[str]:
        """The keys of `lpk._run.notes` that this step shows, with those that its batches have `noticed`."""
        decays = [name for name, update in preconditioner.updates.items() if update.weight_decay or update.shrink]
        cause = ([key for key in _GRADIENT_CAUSES if key in noticed] or ["gradient"])[0]
        seen = {
            "optimizer": not self._is_sgd or any(preconditioner.carries.values()),
            "regularizer": "penalty" in outcome.gradients or bool(decays),
            "batch_statistics": any(norm.training for norm in self._model.tree().batch_norms),
            "other_loss": not same_loss,
            cause: "unattributed" in outcome.gradients,
            "precision": min({parameter.itemsize for parameter in self._model.parameters.values()}) < 4,
        }
        return [key for key, is_seen in seen.items() if is_seen] + sorted(noticed.difference(_GRADIENT_CAUSES))


def _squares(gradient: Weights, diagonals: Weights, matrix: SymmetricMap | None) -> Tensor:
    """Each parameter's squared norm, under `matrix` and under its entry of `diagonals` if it has one."""
    mapped = gradient if matrix is None else applied(matrix.absolute(), gradient)
    return torch.stack([(g * diagonals[n] if n in diagonals else g) @ mapped[n] for n, g in gradient.items()])
