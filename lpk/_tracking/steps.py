"""Turning the optimizer's step and the passes before it into a step record."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from lpk._errors import NotFinite
from lpk._gradients.engine import Engine
from lpk._gradients.gradients import Metric, Weights
from lpk._path.causes import flat, times
from lpk._path.step import Matrix, Step, Summary
from lpk._path.updates import Update, learning_rates, metric_of
from lpk._ranks import Ranks
from lpk._tracking.measures import Sketcher, to_host
from lpk._tracking.passes import Passes
from lpk._tracking.reading import OptimizerReader, Reading
from lpk._tracking.reconcile import Comparison, Reconciliation, reconcile
from lpk._tracking.scale import Scale
from lpk._tracking.snapshots import Snapshots


class StepMaker:
    def __init__(
        self, engine: Engine, reader: OptimizerReader, passes: Passes, snapshots: Snapshots, ranks: Ranks
    ) -> None:
        self._sandbox, self._room, self._sketcher = engine.sandbox, engine.room, Sketcher(engine.room)
        self._reader, self._passes, self._snapshots, self._ranks = reader, passes, snapshots, ranks
        modules = self._sandbox.modules.values()
        self._batch_norms = [module for module in modules if isinstance(module, nn.modules.batchnorm._BatchNorm)]

    def make(self, reading: Reading) -> tuple[Step, Weights]:
        """The step, and how far it moved the weights, flattened. Call it after the update. Raises NotFinite."""
        passes, gradient, world = self._passes, reading.gradient, self._ranks.size
        updates, matrix = self._reader.updates(reading)
        metric = {name: flat(metric_of(updates[name])) if name in updates else 0.0 for name in gradient}
        before, changes = self._snapshots.weights, self._snapshots.take()
        delta = changes.since(before)
        measures, scale = self._sketcher.measure(passes.shares, metric, before), Scale.joined(passes.scales)
        observed = self._sketcher.sketch(gradient, before)
        found = to_host([*observed, torch.stack([move @ move for move in delta.values()])])
        found, squared_length = found[: len(measures.sketch)], found[len(measures.sketch) :].sum()

        inverse, count, weight = scale.weights()
        sums = [measures.plain.sum(0) @ inverse**2, count, weight / world, scale.losses.sum()]
        local = np.concatenate([sums, measures.plain.sum(1) / world**2, measures.sketch / world])
        total = self._ranks.sum(torch.from_numpy(local)).numpy()
        if not math.isfinite(total.sum() + found.sum() + squared_length):
            raise NotFinite
        (squares, count, weight, _), magnitudes, expected = total[:4], total[4 : -len(found)], total[-len(found) :]

        epsilon = max(max(offer.epsilon, offer.plan.epsilon) for offer in passes.offers)
        comparison = Comparison(list(gradient), np.sqrt(magnitudes), epsilon)
        lengths = np.array([piece.shape[0] for piece in observed])
        outcome = reconcile(comparison, expected, found, lengths, gradient, self._totals, reading.penalty, passes.raw)
        if scaled_up := [name for name, diagonal in metric.items() if isinstance(diagonal, Tensor)]:
            outcome.set_aside(comparison.cancelled(expected, lengths).intersection(scaled_up))
        factors = {name: times(factor, 1 / world) for name, factor in outcome.factors.items()}

        energy = _squared_norm(outcome.gradients["samples"], metric, matrix)
        summary = Summary(
            ids=torch.cat([offer.ids for offer in passes.offers]),
            self_influence=torch.from_numpy(self._influence(metric, measures.weighted, factors, matrix) * inverse),
            output_influence=torch.from_numpy(scale.own**2) if scale.at_output else None,
            time=max(learning_rates(self._reader.optimizer).values()),
            length=math.sqrt(squared_length * squares / max(count, 1)),
            energy=float(energy / abs(outcome.common * weight)) if outcome.common * weight else 0.0,
            loss_range=[float(scale.losses.min()), float(scale.losses.max())],
            notes=self._notes(updates, outcome, scale.parallel(epsilon)),
        )
        return Step(summary, changes, factors, outcome.gradients, updates, matrix, reading.earlier_momentum), delta

    def _totals(self, names: list[str]) -> Weights:
        """The sums of the shares, averaged over ranks as the gradient is."""
        totals = {name: torch.zeros_like(self._snapshots.weights[name]).flatten() for name in names}
        for shares in self._passes.shares:
            for name, total in shares.gradients.totals().items():
                if name in totals:
                    totals[name] += total
        return {name: self._ranks.sum(total) / self._ranks.size for name, total in totals.items()}

    def _influence(self, metric: Metric, weighted: np.ndarray, factors: Metric, matrix: Matrix | None) -> np.ndarray:
        """Each share's squared norm under the optimizer's metric, times its factor."""
        batches = self._passes.shares
        if matrix is not None:
            definite = matrix.absolute()
            grams = [definite.times(s.gradients).gram(s.gradients, factors, self._room) for s in batches]
            return torch.cat([gram.diagonal() for gram in grams]).abs().numpy()
        if any(isinstance(factor, Tensor) for factor in factors.values()):
            clamped = {name: times(diagonal, factors.get(name, 0.0)) for name, diagonal in metric.items()}
            return np.abs(self._sketcher.measure(batches, clamped, self._snapshots.weights).weighted).sum(0)
        return np.abs(np.array([factors.get(name, 0.0) for name in metric])) @ weighted

    def _notes(self, updates: dict[str, Update], outcome: Reconciliation, same_loss: bool) -> list[str]:
        is_sgd = isinstance(self._reader.optimizer, torch.optim.SGD)
        seen = {
            "optimizer": not is_sgd or any(update.carry for update in updates.values()),
            "regularizer": "penalty" in outcome.gradients or any(u.weight_decay or u.shrink for u in updates.values()),
            "batch_statistics": any(module.training for module in self._batch_norms),
            "other_loss": not same_loss,
            "gradient": "unattributed" in outcome.gradients,
            "precision": any(parameter.element_size() < 4 for parameter in self._sandbox.parameters.values()),
        }
        return [key for key, is_seen in seen.items() if is_seen]


def _squared_norm(gradient: Weights, metric: Metric, matrix: Matrix | None) -> float:
    if not gradient:
        return 0.0
    mapped = gradient if matrix is None else matrix.absolute().times_vector(gradient)
    diagonals = [metric[name] for name in gradient]
    products = [
        (grad * diagonal if isinstance(diagonal, Tensor) else grad) @ mapped[name]
        for (name, grad), diagonal in zip(gradient.items(), diagonals, strict=True)
    ]
    return float(to_host([torch.stack(products)]) @ [1.0 if isinstance(d, Tensor) else d for d in diagonals])
