"""Register the update rule of another optimizer: quasi-Newton steps on a network with a contractive ReLU block.

The block repeats x <- ReLU(A x + input) with ||A||_2 < 1, which converges linearly (Shen et al., "Newton Design").
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import make_moons
from torch import nn
from torch.nn.utils import parameters_to_vector

import lpk

RATE = 0.6


class Contractive(nn.Module):
    def __init__(self, width=8, repeats=10):
        super().__init__()
        self.lift, self.readout, self.repeats = nn.Linear(2, width), nn.Linear(width, 2), repeats
        self.free = nn.Parameter(torch.randn(width, width))

    def iterates(self, x, count):
        matrix = RATE * self.free / torch.linalg.matrix_norm(self.free, 2)
        lifted, states = self.lift(x), [x.new_zeros(len(x), len(matrix))]
        for _ in range(count):
            states.append(F.relu(F.linear(states[-1], matrix) + lifted))
        return states

    def forward(self, x):
        return self.readout(self.iterates(x, self.repeats)[-1])


def rank_one(inverse, step, change):
    miss = step - inverse @ change
    usable = (miss @ change).abs() > 0.1 * miss.norm() * change.norm()
    return inverse + torch.outer(miss, miss) / (miss @ change) if usable else inverse


def dfp(inverse, step, change):
    image = inverse @ change
    return inverse + torch.outer(step, step) / (step @ change) - torch.outer(image, image) / (change @ image)


def bfgs(inverse, step, change):
    mix = torch.eye(len(step), dtype=step.dtype) - torch.outer(step, change) / (step @ change)
    return mix @ inverse @ mix.T + torch.outer(step, step) / (step @ change)


class QuasiNewton(torch.optim.Optimizer):
    """Steps by -lr H g, shortened to a length of at most `radius`. `matrix` is the map of the last step."""

    def __init__(self, parameters, formula, lr=0.5, radius=0.5):
        super().__init__(parameters, {"lr": lr})
        self.formula, self.radius, self.last = formula, radius, None

    @torch.no_grad()
    def step(self):
        parameters, lr = self.param_groups[0]["params"], self.param_groups[0]["lr"]
        gradient = parameters_to_vector(parameter.grad for parameter in parameters)
        if self.last is None:
            self.inverse = torch.eye(len(gradient), dtype=gradient.dtype)
        elif self.last[0] @ (gradient - self.last[1]) > 0:  # the curvature condition
            self.inverse = self.formula(self.inverse, self.last[0], gradient - self.last[1])
        self.matrix = self.inverse * min(lr, self.radius / float((self.inverse @ gradient).norm()))
        self.last = -self.matrix @ gradient, gradient
        for parameter, part in zip(parameters, self.last[0].split([p.numel() for p in parameters]), strict=True):
            parameter += part.view_as(parameter)


lpk.register_update_rule(QuasiNewton, lambda optimizer: optimizer.matrix)


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    steps = 5 if parser.parse_args().small else 25
    x, y = map(torch.tensor, make_moons(72, noise=0.2, random_state=0))
    train, probes = (x[:64], y[:64]), (x[64:], y[64:])
    for formula in (rank_one, dfp, bfgs):
        torch.manual_seed(0)
        model = Contractive().double()
        optimizer = QuasiNewton(model.parameters(), formula)
        with lpk.Tracker(model, optimizer, loss_fn, probes, rtol=1e-3) as tracker:
            for _ in range(steps):
                tracker.observe(train, range(64))
                optimizer.zero_grad()
                (loss := loss_fn(model, train).mean()).backward()
                optimizer.step()
        run = tracker.result()
        with torch.no_grad():
            states = torch.stack(model.iterates(x, 100))
        distances = (states[:11] - states[-1]).flatten(1).norm(dim=1)
        rate = float((distances[1:] / distances[:-1]).max())
        kernel = "no kernel (indefinite metric)" if run.kernel is None else "a kernel"
        print(
            f"{formula.__name__}: loss {loss:.3f}, relative error {run.verify().relative_error:.1e}, {kernel};", end=" "
        )
        print(f"the block contracts by at most {rate:.2f} a repeat (||A|| = {RATE})")
        assert run.verify() and rate <= RATE


if __name__ == "__main__":
    main()
