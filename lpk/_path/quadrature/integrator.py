"""Following the probes along one step: their losses at its end, and their mean gradients on the way."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lpk._errors import NotFinite
from lpk._gradients.forms.gradients import Gradients
from lpk._isolation.values import ModelValues
from lpk._path.ledger.ledger import Ledger
from lpk._path.options import LedgerOptions
from lpk._path.quadrature.rules import Integral, Tolerance, adaptive_rule, fixed_rule, nodes_after
from lpk._path.spill import SpillList
from lpk._path.step_record import ModelChanges
from lpk._ranks import Ranks
from lpk._samples.at_weights import GradientsAtWeights
from lpk._samples.sample_set import Evaluation, SampleSet
from lpk._torch.multiples import interpolated
from lpk._weights import Weights


@dataclass(frozen=True)
class StepIntegral:
    """What one step did to all probes: the integrals of their blocks, beside the measured change in their losses."""

    end: GradientsAtWeights
    jumps: dict[str, Tensor]  # the changes in loss from what changed at a stroke, by cause, at fixed weights
    movement: Tensor  # the change from there to `end`, by quadrature
    error: Tensor  # the measured change less that
    means: SpillList[Gradients]  # each block's mean gradients
    nodes: list[tuple[GradientsAtWeights, float]]  # the points and weights that all probes share, for the kernel
    nodes_left: list[int]  # each block's ration
    mismatched: bool  # whether the gradient has been seen not to be the loss's derivative


class Integrator:
    """Integrates the probes' gradients along each step, block by block. Ranks that share probes share the blocks."""

    def __init__(self, probes: SampleSet, options: LedgerOptions, ranks: Ranks) -> None:
        self.probes, self._options, self._ranks = probes, options, ranks if probes.shared else Ranks()
        self._budget, self._device = probes.engine.budget, probes.engine.model.device
        self._no_means: SpillList[Gradients] = SpillList.empty(self._budget.means, options.spill_dir, self._device)

    def point(self, values: ModelValues | Callable[[], ModelValues]) -> GradientsAtWeights:
        return GradientsAtWeights(self.probes, values, self._budget.point())

    def trim(self) -> None:
        self._no_means.trim()

    def integrate(
        self, start: GradientsAtWeights, changes: ModelChanges, delta: Weights, ledger: Ledger, mismatched: bool
    ) -> StepIntegral:
        """Follow the probes from `start` through `changes`, which move the weights by `delta`. Raises NotFinite."""
        before, jumps = ledger.current, dict[str, Tensor]()
        edits = changes.edited | changes.joined
        for cause, weights, buffers in (("unattributed", edits, {}), ("buffers", {}, changes.buffers)):
            if weights or buffers:
                start = self._evaluated(ModelValues(start.values.weights | weights, start.values.buffers | buffers))
                jumps[cause], before = start.losses() - before, start.losses()
        end = self._evaluated(ModelValues(start.values.weights | changes.weights, start.values.buffers))
        middle, after = self.point(partial(_between, start, end, changes, 0.5)), end.losses()

        def of_block(block: int) -> Integral:
            if self._options.quadrature != "adaptive":
                nodes = [start] if self._options.quadrature == "left" else [start, end]
                return fixed_rule([node.evaluate(block) for node in nodes], delta, self._budget.max_elements)

            def inside(fraction: float, rows: np.ndarray | None) -> Evaluation:
                if fraction != 0.5:
                    return self.point(partial(_between, start, end, changes, fraction)).evaluate(block, rows)
                if self._options.kernel == "none" or rows is None:
                    return middle.evaluate(block, rows)
                return middle.evaluate(block).take(rows)  # the kernel needs this node for all probes

            ends = start.evaluate(block), end.evaluate(block)
            tolerance = replace(self._tolerance(ledger, after, block), mismatched=mismatched)
            return adaptive_rule(*ends, inside, delta, tolerance, self._budget.max_elements)

        means, movements, nodes_left, refined, any_mismatched = self._no_means, [], [], False, mismatched
        for block, integral in enumerate(self._ranks.map(of_block, len(self.probes.blocks), self._device)):
            means = means.plus(integral.mean, in_memory=not means)
            movements.append(integral.movement.cpu())
            nodes_left.append(nodes_after(ledger.nodes_left[block], integral))
            refined, any_mismatched = refined or integral.nodes > 0, any_mismatched or integral.mismatched
        movement = torch.cat(movements)
        if not (after + movement).isfinite().all():
            raise NotFinite
        if refined:
            nodes = [(start, 1 / 6), (middle, 2 / 3), (end, 1 / 6)]
        else:
            nodes = [(start, 1.0)] if self._options.quadrature == "left" else [(start, 1 / 2), (end, 1 / 2)]
        return StepIntegral(end, jumps, movement, after - before - movement, means, nodes, nodes_left, any_mismatched)

    def _tolerance(self, ledger: Ledger, losses: Tensor, block: int) -> Tolerance:
        drift, rtol = ledger.terms["quadrature"][self.probes.blocks[block]], self._options.rtol
        step, nodes_left = ledger.steps + 1, ledger.nodes_left[block]
        return Tolerance.for_step(step, ledger.initial, losses, drift, rtol, self.probes.epsilon, nodes_left)

    def _evaluated(self, values: ModelValues) -> GradientsAtWeights:
        """The point at `values`. With several ranks it is evaluated at once, each block by one of them."""
        point = self.point(values)
        if self._ranks.size > 1:
            for block, evaluation in enumerate(self._ranks.map(point.evaluate, len(self.probes.blocks), self._device)):
                point.keep(block, Evaluation(evaluation.losses.cpu(), evaluation.gradients))
        return point


def _between(start: GradientsAtWeights, end: GradientsAtWeights, changes: ModelChanges, fraction: float) -> ModelValues:
    """The model's values at a `fraction` of the straight line from `start` to `end`."""
    moved = interpolated(start.values.weights, changes.weights, fraction)
    return ModelValues(start.values.weights | moved, end.values.buffers)
