"""Turning the optimizer's step and the passes before it into a step record."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lpk._errors import LPKError
from lpk._gradients.engine import Engine
from lpk._gradients.gradients import Metric, Weights, rounding_tolerance, working_dtype
from lpk._gradients.terms import squared_norms
from lpk._path.causes import flat, times
from lpk._path.ledger import NotFinite
from lpk._path.step import Matrix, Step, Summary
from lpk._path.updates import Update, learning_rates, metric_of, registration_for
from lpk._ranks import Ranks
from lpk._tracking.passes import Passes
from lpk._tracking.reconcile import Comparison, Reconciliation, reconcile
from lpk._tracking.snapshots import Snapshots

Penalty = Callable[[nn.Module], Tensor]


@dataclass(frozen=True)
class Reading:
    """What has to be read before the update; all flattened. `fresh` names the parameters with no momentum yet."""

    gradient: Weights
    penalty: Weights
    earlier_momentum: Weights
    fresh: set[str]


class StepReader:
    """`started` names the parameters that have had a tracked step."""

    def __init__(
        self,
        engine: Engine,
        optimizer: Optimizer,
        passes: Passes,
        snapshots: Snapshots,
        penalty: Penalty | None,
        ranks: Ranks,
    ) -> None:
        self._sandbox, self._room, self._optimizer = engine.sandbox, engine.room, optimizer
        self._passes, self._snapshots, self._penalty, self._ranks = passes, snapshots, penalty, ranks
        self.registration = registration_for(optimizer)
        self.started: set[str] = set()
        self._signs: dict[str, Tensor] = {}

    def read(self) -> Reading | None:
        """None for a step that will change nothing."""
        optimizer, parameters = self._optimizer, self._sandbox.parameters
        # A GradScaler leaves unscaling and skipping to a fused optimizer.
        scale, overflow = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        grads = {name: p.grad.detach().to_dense() for name, p in parameters.items() if p.grad is not None}
        if not grads or overflow is not None and bool(overflow):
            return None
        if not self._passes.offers:
            raise LPKError(
                "optimizer.step() was called, but lpk saw no batch go through the model and loss.backward() since the "
                "last step. Iterate over tracker.watch(loader), or call tracker.observe(batch, ids) before the forward "
                "pass. A pass inside torch.compile cannot be seen; run it uncompiled."
            )
        leaves_gradient = type(optimizer) is torch.optim.SGD and not any(g["nesterov"] for g in optimizer.param_groups)
        gradient = {
            name: grad.flatten().to(working_dtype(grad.dtype), copy=not leaves_gradient) for name, grad in grads.items()
        }
        if scale is not None:
            gradient = {name: grad / scale for name, grad in gradient.items()}
        key = self.registration.momentum_key if self.registration else None
        momenta = {name: optimizer.state.get(parameters[name], {}).get(key) for name in gradient}
        earlier = {
            name: momentum.detach().to_dense().flatten().to(gradient[name].dtype, copy=True)
            for name, momentum in momenta.items()
            if momentum is not None and name not in self.started
        }
        fresh = {name for name, momentum in momenta.items() if momentum is None}
        return Reading(gradient, self._penalty_gradient(), earlier, fresh)

    def _penalty_gradient(self) -> Weights:
        if self._penalty is None:
            return {}
        with self._sandbox.isolated():
            value = self._penalty(self._sandbox.model)
            if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
                raise LPKError("penalty(model) must return a tensor of one number that depends on the parameters.")
            grads = torch.autograd.grad(value, list(self._sandbox.parameters.values()), allow_unused=True)
        found = zip(self._sandbox.parameters, grads, strict=True)
        return {name: grad.flatten().to(working_dtype(grad.dtype)) for name, grad in found if grad is not None}

    def _updates(self, reading: Reading) -> tuple[dict[str, Update], Matrix | None]:
        names = {id(parameter): name for name, parameter in self._sandbox.parameters.items()}
        if self.registration is None:
            rates = learning_rates(self._optimizer)
            return {names[id(p)]: Update(lr=lr) for p, lr in rates.items() if id(p) in names}, None
        found = self.registration.rule(self._optimizer)
        if isinstance(found, Tensor):
            sizes = {
                names[id(p)]: p.numel() for g in self._optimizer.param_groups for p in g["params"] if id(p) in names
            }
            return dict.fromkeys(sizes, Update(lr=1.0)), _checked_matrix(found, sizes, reading.gradient)
        if not isinstance(found, Mapping) or not all(isinstance(update, Update) for update in found.values()):
            raise LPKError("An update rule must return a dict from parameters to lpk.Update, or one matrix.")
        updates = {names[id(parameter)]: update for parameter, update in found.items() if id(parameter) in names}
        if isinstance(self._optimizer, torch.optim.SGD):  # its first momentum is the gradient, without dampening
            updates |= {
                n: dataclasses.replace(u, gain=1.0) for n, u in updates.items() if n in reading.fresh and u.carry
            }
        return updates, None

    def finish(self, reading: Reading) -> Step:
        """Call it after the update. Raises NotFinite."""
        passes, gradient, world = self._passes, reading.gradient, self._ranks.size
        updates, matrix = self._updates(reading)
        names = list(gradient)
        metric = {name: flat(metric_of(updates[name])) if name in updates else 0.0 for name in names}
        before, changes = self._snapshots.weights, self._snapshots.take()
        plain, weighted, sketch = self._measure_shares(names, metric)
        observed = [gradient[name].view(-1, len(self._signs[name])) @ self._signs[name] for name in names]
        moved = torch._foreach_norm(
            torch._foreach_sub(list(changes.weights.values()), [before[n] for n in changes.weights])
        )

        live, own, losses = (
            np.concatenate([getattr(s, part) for s in passes.scales]) for part in ("live", "own", "losses")
        )
        inverse = np.divide(own, live, out=np.zeros_like(own), where=live > 0)
        counted = (live > 0) | (own == 0)  # a sample of weight 0 shows nothing of its gradient
        weight = (1 / inverse[inverse > 0]).mean() * counted.sum() if inverse.any() else 0.0
        sums = [plain.sum(0) @ inverse**2, counted.sum(), weight / world, losses.sum()]
        local = np.concatenate([sums, plain.sum(1) / world**2, sketch.cpu().double().numpy() / world])
        total = self._ranks.sum(torch.from_numpy(local)).numpy()
        (squares, count, weight, _), magnitudes, expected = np.split(total, [4, 4 + len(names)])
        found, step_norms = np.split(torch.cat([*observed, torch.stack(moved)]).cpu().double().numpy(), [len(expected)])
        if not all(np.isfinite(values).all() for values in (total, found, step_norms)):
            raise NotFinite

        epsilon = max(max(offer.epsilon, offer.plan.epsilon) for offer in passes.offers)
        comparison = Comparison(
            names, np.sqrt(magnitudes), rounding_tolerance(epsilon), 16 * epsilon if epsilon < 1e-6 else 1e-3
        )
        cuts = np.cumsum([len(piece) for piece in observed])[:-1]
        sketches = np.split(expected, cuts), np.split(found, cuts)
        outcome = reconcile(comparison, sketches, gradient, lambda: self._totals(gradient), reading.penalty, passes.raw)
        _set_rounding_aside(outcome, metric, comparison, sketches[0])
        factors = {name: times(factor, 1 / world) for name, factor in outcome.factors.items()}
        influence, energy = self._influence(names, metric, weighted, factors, outcome, matrix)

        self.started.update(names)
        at_output = all(scale.at_output for scale in passes.scales)
        summary = Summary(
            ids=torch.cat([offer.ids for offer in passes.offers]),
            self_influence=torch.from_numpy(influence * inverse),
            output_influence=torch.from_numpy(own**2) if at_output else None,
            time=max(learning_rates(self._optimizer).values()),
            length=float(np.linalg.norm(step_norms) * math.sqrt(squares / max(count, 1))),
            energy=float(energy / abs(outcome.common * weight)) if outcome.common * weight else 0.0,
            loss_range=[float(losses.min()), float(losses.max())],
            notes=self._notes(updates, matrix, outcome, epsilon),
        )
        return Step(summary, changes, factors, outcome.gradients, updates, matrix, reading.earlier_momentum)

    def _measure_shares(self, names: list[str], metric: Metric) -> tuple[np.ndarray, np.ndarray, Tensor]:
        """The shares' squared norms, plain and under `metric`, each (parameters, samples), and their sum's sketch."""
        for name in names:
            if name not in self._signs:
                self._signs[name] = _random_signs(self._snapshots.weights[name])
        norms, sketches = [], []
        for shares in self._passes.shares:
            rows, pieces = [], []
            for name in names:
                signs, terms, diagonal = self._signs[name], shares.gradients.terms.get(name), metric[name]
                if terms is None:
                    rows += [signs.new_zeros(shares.gradients.size)] * 2
                    pieces.append(signs.new_zeros(self._snapshots.weights[name].numel() // len(signs)))
                else:
                    rows += squared_norms(terms, diagonal if isinstance(diagonal, Tensor) else None, self._room)
                    pieces.append(sum((term.sketch(signs) for term in terms[1:]), terms[0].sketch(signs)))
            norms.append(torch.stack(rows))
            sketches.append(torch.cat(pieces))
        both = torch.cat(norms, 1).cpu().double().numpy()
        scalars = np.array([1.0 if isinstance(metric[name], Tensor) else metric[name] for name in names])
        return both[0::2], both[1::2] * scalars[:, None], sum(sketches[1:], sketches[0])

    def _totals(self, gradient: Weights) -> Weights:
        totals = {name: torch.zeros_like(grad) for name, grad in gradient.items()}
        for shares in self._passes.shares:
            for name, total in shares.gradients.totals().items():
                if name in totals:
                    totals[name] += total
        return {name: self._ranks.sum(total) / self._ranks.size for name, total in totals.items()}

    def _influence(
        self,
        names: list[str],
        metric: Metric,
        weighted: np.ndarray,
        factors: Metric,
        outcome: Reconciliation,
        matrix: Matrix | None,
    ) -> tuple[np.ndarray, float]:
        """Under the optimizer's metric: each share's squared norm times its factor, and the gradient's squared norm."""
        gradient = outcome.gradients["samples"]
        if matrix is not None:
            matrix = matrix.absolute()
            parts = [
                matrix.times(s.gradients).gram(s.gradients, factors, self._room).diagonal() for s in self._passes.shares
            ]
            product = matrix.times_vector(gradient)
            return torch.cat(parts).abs().numpy(), float(sum(product[name] @ grad for name, grad in gradient.items()))
        if any(isinstance(factor, Tensor) for factor in factors.values()):
            clamped = {name: times(metric[name], abs(factors.get(name, 0.0))) for name in names}
            influence = self._measure_shares(names, clamped)[1].sum(0)
        else:
            influence = np.abs([factors.get(name, 0.0) for name in names]) @ weighted
        energies = [
            (grad * diagonal) @ grad if isinstance(diagonal := metric[name], Tensor) else (grad @ grad) * diagonal
            for name, grad in gradient.items()
        ]
        return influence, float(torch.stack(energies).sum()) if energies else 0.0

    def _notes(
        self, updates: dict[str, Update], matrix: Matrix | None, outcome: Reconciliation, epsilon: float
    ) -> list[str]:
        modules, parameters = self._sandbox.modules.values(), self._sandbox.parameters.values()
        plain = isinstance(self._optimizer, torch.optim.SGD) and matrix is None
        seen = {
            "optimizer": not plain or any(update.carry for update in updates.values()),
            "regularizer": "penalty" in outcome.gradients or any(u.weight_decay or u.shrink for u in updates.values()),
            "batch_statistics": any(m.training and isinstance(m, nn.modules.batchnorm._BatchNorm) for m in modules),
            "other_loss": not all(scale.parallel(epsilon) for scale in self._passes.scales),
            "gradient": "unattributed" in outcome.gradients,
            "precision": any(parameter.element_size() < 4 for parameter in parameters),
        }
        return [key for key, is_seen in seen.items() if is_seen]


def _random_signs(weight: Tensor) -> Tensor:
    """The vector that sketches multiply by; its lengths vary too, so that no regular pattern cancels."""
    draws = torch.rand(math.prod(weight.shape[1:]), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    return (draws + 0.5 * draws.sign()).to(weight)


def _set_rounding_aside(
    outcome: Reconciliation, metric: Metric, comparison: Comparison, sums: list[np.ndarray]
) -> None:
    """Book to no sample a gradient whose shares cancel exactly, as for a bias in front of BatchNorm.

    What is left is rounding, which Adam scales up to a full step; the shares would be scaled up with it.
    """
    for name, total, magnitude in zip(comparison.names, sums, comparison.magnitudes, strict=True):
        if isinstance(metric[name], Tensor) and np.linalg.norm(total) < comparison.tolerance * magnitude:
            outcome.gradients["samples"] = dict(outcome.gradients["samples"])
            outcome.gradients.setdefault("rounding", {})[name] = outcome.gradients["samples"].pop(name)
            del outcome.factors[name]


def _checked_matrix(values: Tensor, sizes: dict[str, int], gradient: Weights) -> Matrix:
    size = sum(sizes.values())
    if values.shape != (size, size):
        raise LPKError(f"The update rule returned shape {tuple(values.shape)}; {size} weights need ({size}, {size}).")
    values = values.detach().to(next(iter(gradient.values())), copy=True)
    if not values.isfinite().all():
        raise NotFinite
    if (values - values.T).norm() > rounding_tolerance(torch.finfo(values.dtype).eps) * values.norm():
        raise LPKError("The update rule returned a matrix that is not symmetric; lpk takes only symmetric ones.")
    return Matrix(values, sizes)
