"""Small problems for the index, and its formulas written out slowly in float64."""

import copy
from dataclasses import dataclass

import torch

import lpk
from lpk._index.sketch import Sketch
from tests import reference
from tests.models import CASES

WIDTH = 1024
# Room for 12 samples in a shard at that width.
SMALL_BUDGET = 400_000


def moved_states(model, count=2):
    """States near the model's own, with other running statistics too."""
    states = []
    for _ in range(count):
        moved = copy.deepcopy(model)
        means = [buffer for name, buffer in moved.named_buffers() if name.endswith("running_mean")]
        for tensor in (*reference.trainable(moved), *means):
            tensor.data += 0.1 * torch.randn_like(tensor)
        states.append(moved.state_dict())
    return states


@dataclass
class Problem:
    model: object
    loss_fn: object
    train: object
    probes: object
    states: list

    @staticmethod
    def of(case="mlp", samples=30, checkpoints=2):
        case = CASES[case] if isinstance(case, str) else case
        model = case.model()
        return Problem(model, case.loss_fn, case.data(samples), case.data(3), moved_states(model, checkpoints))

    def index(self, **changes):
        options = {"model": self.model, "loss_fn": self.loss_fn, "train": self.train, "checkpoints": self.states}
        return lpk.build_index(**options | {"width": WIDTH} | changes)

    def values(self, **changes):
        return self.index(**changes).query(self.probes).values

    def at(self, number):
        model = copy.deepcopy(self.model).eval()
        model.load_state_dict(self.states[number])
        return model

    def features(self, data, loss_fn=None, exact=False):
        """Each sample's f, and its losses and norms at each checkpoint. If `exact`, gradients are not sketched."""
        loss_fn, directions, losses, norms = loss_fn or self.loss_fn, [], [], []
        for number in range(len(self.states)):
            gradients = reference.jacobian(model := self.at(number), loss_fn, data)
            rows = gradients if exact else sketched(model, gradients, number, len(self.states))
            losses.append(loss_fn(model, data).detach())
            norms.append(rows.norm(dim=1))
            directions.append((rows / norms[-1][:, None]).nan_to_num())
        total = torch.cat(directions, 1) if exact else sum(directions)
        return (total / total.norm(dim=1, keepdim=True)).nan_to_num(), torch.stack(losses, 1), torch.stack(norms, 1)

    def alignment(self, measure=None, exact=False):
        return self.features(self.probes, measure, exact)[0] @ self.features(self.train, exact=exact)[0].T

    def removal(self, measure=None):
        """With exact gradients and the exact inverse. It needs more samples than H has directions."""
        (f, losses, norms), asked = self.features(self.train, exact=True), self.features(self.probes, measure, True)[0]
        w = (norms**2 / losses).where(losses != 0, 0).mean(1)
        w = torch.ones_like(w) if (losses < 0).any() else w.clamp(max=w.quantile(0.99))
        curvature = f.T @ (f * (w / w.mean())[:, None])
        return asked @ torch.linalg.solve(curvature + 2 * torch.eye(len(curvature)), f.T) * norms.mean(1)


def sketched(model, gradients, number, count, width=WIDTH, seed=0):
    """The index's own map, applied to rows of whole gradients one entry at a time."""
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    matrices, places, signs = Sketch(parameters, width, seed, number, count).matrices, [], []
    for matrix in (matrix for name in parameters for matrix in matrices[name]):
        rows, columns = (
            torch.arange(fold.length) if fold.slots is None else fold.slots for fold in (matrix.rows, matrix.columns)
        )
        places.append((matrix.start + rows[:, None] * matrix.columns.size + columns).flatten() % width)
        signs.append(torch.outer(matrix.rows.signs, matrix.columns.signs).flatten())
    return gradients.new_zeros(len(gradients), width).index_add(1, torch.cat(places), gradients * torch.cat(signs))


def assert_within_float16(actual, expected):
    """Features are stored in float16, which rounds each entry by up to 2**-11 of itself."""
    assert reference.worst_entry(actual, expected) < 1e-3
