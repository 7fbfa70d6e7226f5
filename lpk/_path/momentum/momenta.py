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
        """The momenta after `step`, and how far each cause moved the parameters from `weights`."""
        preconditioner, by_cause, moves = step.preconditioner, self._copy(), ByCause()
        weights = weights | step.changes.edited
        for name, update in preconditioner.updates.items():
            gradients = {cause: grads[name] for cause, grads in step.gradients.items() if name in grads}
            if update.maximize:
                gradients = {cause: -gradient for cause, gradient in gradients.items()}
            if update.weight_decay:
                gradients["weight_decay"] = update.weight_decay * weights[name].flatten()
            for cause in dict.fromkeys([*gradients, *by_cause]):
                momentum, move = preconditioner.advance(name, by_cause.get(cause, {}).get(name), gradients.get(cause))
                if momentum is not None:
                    by_cause.setdefault(cause, {})[name] = momentum
                if move is not None:
                    _add(moves, cause, name, move)
        if (matrix := preconditioner.matrix) is not None:
            moves = {cause: applied(matrix, move) for cause, move in moves.items()}
            if isinstance(matrix, Sides):
                moves["newton_schulz"] = {name: side.rounding for name, side in matrix.by_name.items()}
        for name, update in preconditioner.updates.items():
            if update.shrink:
                _add(moves, "weight_decay", name, -update.shrink * weights[name].flatten())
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


def add_stray_movement(moves: ByCause, delta: Weights, weights: Weights) -> bool:
    """Add to `moves` what of `delta` they do not explain, where that is more than rounding. Says if there was any."""
    strays, squares = {}, []
    for name, step in delta.items():
        stray = step
        for move in moves.values():
            if name in move:
                stray = step - move[name] if stray is step else stray.sub_(move[name])
        strays[name] = stray
        squares += [vector @ vector for vector in (stray, step, weights[name].flatten())]
    stray_norms, step_norms, weight_norms = np.sqrt(torch.stack(squares).cpu().double().numpy()).reshape(-1, 3).T
    if np.isnan(stray_norms).any():
        raise LPKError("The optimizer's update rule gave NaN. Its lr and gain must be finite where a gradient is 0.")
    epsilon = np.array([torch.finfo(step.dtype).eps for step in delta.values()])
    beyond = stray_norms > epsilon * weight_norms + epsilon ** (2 / 3) * step_norms
    for name in itertools.compress(strays, beyond):
        _add(moves, "unattributed", name, strays[name])
    return bool(beyond.any())
