"""One model, dataset and plain loop that every framework must agree with.

Each input holds its own index, so the plain loop can repeat the batches that a framework drew without lpk's help.
"""

import torch
import torch.nn.functional as F
from torch import nn

import lpk

SAMPLES = 11


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def data():
    generator = torch.Generator().manual_seed(2)
    x = torch.randn(SAMPLES + 3, 4, generator=generator)
    x[:, 0] = torch.arange(SAMPLES + 3) / 16
    y = torch.randint(3, (SAMPLES + 3,), generator=generator)
    return (x[:SAMPLES], y[:SAMPLES]), (x[SAMPLES:], y[SAMPLES:])


def ids_in(x):
    return (x[:, 0] * 16).long().tolist()


def optimizer(parameters):
    return torch.optim.AdamW(parameters, 0.02)


def plain_run(windows, divisor=1, clip=None, schedule=lambda _: 1.0):
    """`windows` lists, for each step, the ids of each batch in it."""

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    model, ((x, y), probes) = network(), data()
    adamw = optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(adamw, schedule)
    with lpk.Tracker(model, adamw, loss_fn, probes, num_samples=SAMPLES, quadrature="trapezoid") as tracker:
        for window in windows:
            adamw.zero_grad()
            for ids in window:
                tracker.observe((x[ids], y[ids]), ids)
                (loss_fn(model, (x[ids], y[ids])).mean() / divisor).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            adamw.step()
            scheduler.step()
    return tracker.result()


def assert_agree(run, expected):
    assert run.verify().passed, run.verify()
    for name in ("contributions", "kernel", "self_influence", "times_seen", "other"):
        torch.testing.assert_close(getattr(run, name), getattr(expected, name), rtol=1e-3, atol=2e-6)
    torch.testing.assert_close(run.history.complexity, expected.history.complexity, rtol=1e-4, atol=0)
