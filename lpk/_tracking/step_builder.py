"""Making the record of a step from the batches' shares, what was read from the optimizer, and the model's changes."""

import math

import numpy as np
import torch
from torch import Tensor

from lpk import _torch
from lpk._errors import NotFinite
from lpk._gradients.engine import Engine
from lpk._gradients.gradients import Metric, Weights
from lpk._path.preconditioner import Matrix, Preconditioner, product
from lpk._path.step import Changes, StepRecord, Summary
from lpk._ranks import Ranks
from lpk._tracking.accumulation import Accumulation
from lpk._tracking.gradient_check import Comparison, Reconciliation, reconcile
from lpk._tracking.loss_weights import LossWeights
from lpk._tracking.optimizer_reader import AfterUpdate, BeforeUpdate
from lpk._tracking.share_norms import ShareNorms, Sketcher, to_host

# What the batches may have shown of the reason why a gradient is unattributed, surest first.
_GRADIENT_CAUSES = ("after_mean", "coupled", "rows")


class StepBuilder:
    """It keeps nothing from step to step. Every rank must call it."""

    def __init__(self, engine: Engine, is_sgd: bool, ranks: Ranks) -> None:
        self._model, self._max_elements, self._is_sgd, self._ranks = engine.model, engine.max_elements, is_sgd, ranks
        self._sketcher = Sketcher(engine.max_elements)

    def build(
        self,
        batches: Accumulation,
        before: BeforeUpdate,
        after: AfterUpdate,
        changes: Changes,
        delta: Weights,
        samples: int,
    ) -> StepRecord:
        """`delta` is the move of the weights. Raises NotFinite."""
        preconditioner, world = after.preconditioner, self._ranks.size
        rates = preconditioner.metric()
        metric = {name: rates.get(name, 0.0) for name in before.gradient}
        norms = self._sketcher.measure(batches.shares, metric, changes.weights)
        weights = LossWeights.joined(list(batches.weights))
        inverse_weights = weights.inverse()

        # One transfer from the device, and one sum over ranks, for all that the step's figures and checks need.
        pieces = self._sketcher.sketch(before.gradient, changes.weights)
        on_device = [*pieces, torch.stack([move @ move for move in delta.values()])]
        found_sketch, squared_moves = np.split(to_host(on_device), [len(norms.sketch)])
        squared_gradients = norms.plain.sum(0) @ inverse_weights**2
        scalars = [squared_gradients, weights.known(), weights.total() / world, weights.losses.sum()]
        local = np.concatenate([scalars, norms.plain.sum(1) / world**2, norms.sketch / world])
        summed = self._ranks.sum(torch.from_numpy(local)).numpy()
        if not math.isfinite(summed.sum() + found_sketch.sum() + squared_moves.sum()):
            raise NotFinite
        (squared_gradients, known, total_weight, _), squared_shares, expected_sketch = np.split(
            summed, [4, 4 + len(metric)]
        )

        comparison = Comparison(list(metric), np.sqrt(squared_shares), batches.epsilon)
        lengths = np.array([piece.shape[0] for piece in pieces])
        outcome = reconcile(
            comparison,
            expected_sketch,
            found_sketch,
            lengths,
            before.gradient,
            lambda names: self._share_sums(batches, {name: before.gradient[name] for name in names}),
            before.penalty,
            batches.unclipped,
        )
        if scaled_up := [name for name, diagonal in metric.items() if isinstance(diagonal, Tensor)]:
            outcome.set_aside(comparison.cancelled(expected_sketch, lengths).intersection(scaled_up))
        factors = {name: product(factor, 1 / world) for name, factor in outcome.factors.items()}

        loss_scale = abs(outcome.common * total_weight)  # the optimizer's gradient over that of the mean loss
        energy = _squared_norm(outcome.gradients["samples"], metric, preconditioner.matrix)
        influence = self._influence(batches, metric, norms, factors, preconditioner.matrix, changes.weights)
        summary = Summary(
            ids=torch.cat([batch.ids for batch in batches.batches]),
            self_influence=torch.from_numpy(influence * inverse_weights),
            output_influence=torch.from_numpy(weights.own**2) if weights.at_output else None,
            time=after.time,
            length=math.sqrt(squared_moves.sum() * squared_gradients / max(known, 1)),
            energy=float(energy / loss_scale) if loss_scale else 0.0,
            loss_range=[float(weights.losses.min()), float(weights.losses.max())],
            notes=self._notes(preconditioner, outcome, weights.same_loss(batches.epsilon), batches.notes),
            audit=None if batches.audit is None else list(batches.audit),
        )
        found = {name: momentum for name, momentum in before.momentum_found.items() if name in preconditioner.carries}
        shares = batches.shares if batches.by_token is None else batches.by_token
        return StepRecord(summary, changes, shares, factors, outcome.gradients, preconditioner, found, samples)

    def _share_sums(self, batches: Accumulation, like: Weights) -> Weights:
        """Averaged over ranks, as the gradient is."""
        sums = {name: torch.zeros_like(gradient) for name, gradient in like.items()}
        for shares in batches.shares:
            for name, total in shares.gradients.totals().items():
                if name in sums:
                    sums[name] += total
        return {name: self._ranks.sum(total) / self._ranks.size for name, total in sums.items()}

    def _influence(
        self,
        batches: Accumulation,
        metric: Metric,
        norms: ShareNorms,
        factors: Metric,
        matrix: Matrix | None,
        weights: Weights,
    ) -> np.ndarray:
        """Each share's squared norm under the optimizer's metric, times its factor."""
        if matrix is not None:
            definite = matrix.absolute()
            grams = [definite.apply(s.gradients).gram(s.gradients, factors, self._max_elements) for s in batches.shares]
            return torch.cat([gram.diagonal() for gram in grams]).abs().numpy()
        if any(isinstance(factor, Tensor) for factor in factors.values()):
            clamped = {name: product(diagonal, factors.get(name, 0.0)) for name, diagonal in metric.items()}
            return np.abs(self._sketcher.measure(batches.shares, clamped, weights).weighted).sum(0)
        return np.abs(np.array([factors.get(name, 0.0) for name in metric])) @ norms.weighted

    def _notes(
        self, preconditioner: Preconditioner, outcome: Reconciliation, same_loss: bool, noticed: frozenset[str]
    ) -> list[str]:
        decays = any(update.weight_decay or update.shrink for update in preconditioner.updates.values())
        cause = next((key for key in _GRADIENT_CAUSES if key in noticed), "gradient")
        seen = {
            "optimizer": not self._is_sgd or any(preconditioner.carries.values()),
            "regularizer": "penalty" in outcome.gradients or decays,
            "batch_statistics": any(isinstance(m, _torch.BatchNorm) for m in self._model.training_modules()),
            "other_loss": not same_loss,
            cause: "unattributed" in outcome.gradients,
            "precision": any(parameter.element_size() < 4 for parameter in self._model.parameters.values()),
        }
        return [key for key, is_seen in seen.items() if is_seen] + sorted(noticed.difference(_GRADIENT_CAUSES))


def _squared_norm(gradient: Weights, metric: Metric, matrix: Matrix | None) -> float:
    if not gradient:
        return 0.0
    mapped = gradient if matrix is None else matrix.absolute().apply_to_vector(gradient)
    diagonals = [metric[name] for name in gradient]
    products = [
        (grad * diagonal if isinstance(diagonal, Tensor) else grad) @ mapped[name]
        for (name, grad), diagonal in zip(gradient.items(), diagonals, strict=True)
    ]
    return float(to_host([torch.stack(products)]) @ [1.0 if isinstance(d, Tensor) else d for d in diagonals])
