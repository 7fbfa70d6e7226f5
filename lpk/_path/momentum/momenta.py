"""Splitting each step by cause: the optimizer's update is linear, so every cause has a momentum of its own."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpk._errors import LPKError
from lpk._optimizers.matrices import Sides, applied
from lpk._path.step_record import StepRecord
from lpk._torch.multiples import add_multiples, multiples
from lpk._weights import Weights, add_named, rounding_tolerance

# The samples' momentum is kept in two parts, so that the older can be written off when the sweep lets go of it.
SAMPLE_CAUSES = ("samples", "older_samples")

# For each cause, a flattened tensor for each parameter.
ByCause = dict[str, Weights]


def _add(table: ByCause, cause: str, name: str, amount: Tensor) -> None:
    add_named(table.setdefault(cause, {}), name, amount)


@dataclass(frozen=True)
class Momenta:
    """The momentum that is due to each cause. Together they are the optimizer's own."""

    by_cause: ByCause

    def _copy(self) -> ByCause:
        return {cause: dict(momenta) for cause, momenta in self.by_cause.items()}

    def matched_to(self, found: Mapping[str, Tensor | None], epsilon: float) -> tuple["Momenta", list[str]]:
        """The momenta made to agree with what the optimizer was `found` to hold, and the parameters that differed.

        All momentum that these do not add up to becomes "earlier_momentum".
        """
        if not found:
            return self, []
        by_cause, replaced = self._copy(), []
        for name, momentum in found.items():
            if parts := [momenta[name] for momenta in by_cause.values() if name in momenta]:
                allowed = 4 * rounding_tolerance(epsilon) * sum(part.norm() for part in parts)
                if momentum is not None and torch.dist(momentum, sum(parts[1:], parts[0])) <= allowed:
                    continue
                replaced.append(name)
                for momenta in by_cause.values():
                    momenta.pop(name, None)
            if momentum is not None:
                _add(by_cause, "earlier_momentum", name, momentum)
        return Momenta(by_cause), replaced

    def drifted_to(self, found: Mapping[str, Tensor | None]) -> "Momenta":
        """The momenta with all by which they miss what the optimizer was `found` to hold as that of "drift"."""
        by_cause = self._copy()
        for name, momentum in found.items():
            parts = [momenta[name] for momenta in self.by_cause.values() if name in momenta]
            if parts and momentum is not None:
                _add(by_cause, "drift", name, momentum - sum(parts[1:], parts[0]))
        return Momenta(by_cause)

    def advanced(self, step: StepRecord, weights: Weights) -> tuple["Momenta", ByCause]:
        """The momenta after `step`, and how far each cause, with all "samples" as one, moved the `weights`."""
        preconditioner, by_cause, moves = step.preconditioner, dict(self.by_cause), ByCause()
        updates, weights, gradients = preconditioner.updates, weights | step.changes.edited, dict(step.gradients)
        if negated := {name: -1.0 for name, update in updates.items() if update.maximize}:
            gradients = {cause: gradient | multiples(gradient, negated) for cause, gradient in gradients.items()}
        decaying = {name: weights[name].flatten() for name, u in updates.items() if u.weight_decay or u.shrink}
        if decays := {name: update.weight_decay for name, update in updates.items() if update.weight_decay}:
            gradients["weight_decay"] = multiples(decaying, decays)
        for cause in gradients | by_cause:
            move = moves.setdefault("samples" if cause in SAMPLE_CAUSES else cause, {})
            if momentum := preconditioner.advance(by_cause.get(cause, {}), gradients.get(cause, {}), move):
                by_cause[cause] = momentum
        moves = {cause: move for cause, move in moves.items() if move}
        if (matrix := preconditioner.matrix) is not None:
            moves = {cause: applied(matrix, move) for cause, move in moves.items()}
            if isinstance(matrix, Sides):
                moves["newton_schulz"] = {name: side.rounding for name, side in matrix.by_name.items()}
        if shrinks := {name: -update.shrink for name, update in updates.items() if update.shrink}:
            add_multiples(moves.setdefault("weight_decay", {}), decaying, shrinks)
        return Momenta(by_cause), moves

    def disowned(self) -> "Momenta":
        """The momenta with the samples' as "earlier_momentum", for when the steps behind it are let go."""
        by_cause = self._copy()
        for cause in SAMPLE_CAUSES:
            for name, momentum in by_cause.pop(cause, {}).items():
                _add(by_cause, "earlier_momentum", name, momentum)
        return Momenta(by_cause)

    def aged(self) -> "Momenta":
        """The momenta after the window turns: the older samples' becomes unattributed, and the newer the older."""
        by_cause = self._copy()
        for name, momentum in by_cause.pop("older_samples", {}).items():
            _add(by_cause, "unattributed", name, momentum)
        by_cause["older_samples"] = by_cause.pop("samples", {})
        if earlier := by_cause.get("earlier_momentum"):  # it would decay into subnormal numbers, which are slow
            by_cause["earlier_momentum"] = {name: m * (m.abs() > 1e-25) for name, m in earlier.items()}
        return Momenta(by_cause)


def moves_by_other_causes(moves: ByCause, delta: Weights, weights: Weights) -> tuple[ByCause, bool]:
    """Return the `moves` that are not the samples', and whether all together miss `delta` by more than rounding.

    Where they do, what they miss is added to the "unattributed" move. The samples' move is written over.
    """
    others = {cause: dict(move) for cause, move in moves.items() if cause != "samples"}
    excess = dict(moves.get("samples", {}))
    for move in others.values():
        add_multiples(excess, move, dict.fromkeys(delta, 1.0))
    add_multiples(excess, delta, dict.fromkeys(delta, -1.0))
    vectors = [excess[name] for name in delta] + [weights[name].flatten() for name in delta]
    excess_norms, weight_norms = _norms(vectors).reshape(2, -1)
    if np.isnan(excess_norms).any():
        raise LPKError("The optimizer's update rule gave NaN. Its lr and gain must be finite where a gradient is 0.")
    epsilon = np.array([torch.finfo(step.dtype).eps for step in delta.values()])
    beyond = excess_norms > epsilon * weight_norms
    if beyond.any():  # the rounding of the weights is nearly always enough, which spares a pass over the step
        beyond = excess_norms > epsilon * weight_norms + epsilon ** (2 / 3) * _norms([*delta.values()])
    for name in itertools.compress(delta, beyond):
        _add(others, "unattributed", name, -excess[name])
    return others, bool(beyond.any())


def _norms(vectors: list[Tensor]) -> np.ndarray:
    return np.sqrt(torch.stack([vector @ vector for vector in vectors]).cpu().double().numpy())
