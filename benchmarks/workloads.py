"""The workloads that the benchmarks share, on real images or text."""

import argparse
import copy
import pydoc_data.topics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import lpk

NAMES = ("mlp", "cnn", "gpt")
MISTAKEN_FOR = torch.tensor([0, 1, 2, 5, 9, 5, 6, 7, 8, 9])  # for wrong labels that agree with one another


def parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--data", help="an .npz with MNIST as x_train and y_train; by default enlarged 8x8 digits")
    result.add_argument("--device", default="cpu")
    return result


def run_parts(description, *functions):
    """Call those that --parts names, or all, with --data."""
    parts, arguments = {function.__name__: function for function in functions}, parser(description)
    arguments.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = arguments.parse_args()
    for part in args.parts:
        parts[part](args.data)


def images(path):
    if path is None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return F.interpolate(torch.tensor(digits.images / 16).float()[:, None], 28), torch.tensor(digits.target)
    with np.load(path) as file:
        return torch.tensor(file["x_train"]).view(-1, 1, 28, 28) / 255, torch.tensor(file["y_train"]).long()


def small_images(path, seed, *sizes):
    """Sets of these sizes at 14 x 14, with no image in two. They are smaller if the data is."""
    x, y = images(path)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    sizes = [size * min(len(y), sum(sizes)) // sum(sizes) for size in sizes]
    return [(F.adaptive_avg_pool2d(x[rows], 14), y[rows]) for rows in order[: sum(sizes)].split(sizes)]


def text():
    """The bytes of the reference manual that ships with Python, as inputs and next bytes."""
    raw = torch.tensor(list(" ".join(pydoc_data.topics.topics.values()).encode()))
    windows = raw[: len(raw) // 65 * 65].view(-1, 65)
    windows = windows[torch.randperm(len(windows))]
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()


def logits(model, x):
    output = model(x)
    return output if isinstance(output, torch.Tensor) else output.logits


def sample_losses(model, batch):
    x, y = batch
    losses = F.cross_entropy(logits(model, x).flatten(0, -2), y.flatten(), reduction="none")
    return losses if y.ndim == 1 else losses.view(y.shape).mean(1)


def convolution(before, after, stride=1):
    return nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def stage(before, width):
    block = Residual(*convolution(width, width), nn.ReLU(), *convolution(width, width))
    return *convolution(before, width, 2), nn.ReLU(), block


@dataclass
class Workload:
    model: nn.Module
    train: TensorDataset
    probes: tuple
    batch_size: int

    def loader(self, steps):
        """Whole batches are cut from the tensors, so that loading does not hide the cost of tracking."""
        order = RandomSampler(
            self.train, num_samples=steps * self.batch_size, generator=torch.Generator().manual_seed(1)
        )
        return DataLoader(self.train, batch_size=None, sampler=list(BatchSampler(order, self.batch_size, False)))


def workload(name, data=None, device="cpu", probes=None):
    torch.manual_seed(0)
    x, y = text() if name == "gpt" else images(data)
    if name == "mlp":
        layers = nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
        model, batch_size, count = nn.Sequential(*layers), 256, 32
    elif name == "cnn":
        first = nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
        second = nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
        head = nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)
        model, batch_size, count = nn.Sequential(*first, *second, *head), 128, 16
    elif name == "resnet":
        x, y = F.adaptive_avg_pool2d(x[:3016], 14), y[:3016]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
        model, batch_size, count = nn.Sequential(*stage(1, 16), *stage(16, 32), *head), 64, 16
    else:
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 256, "n_positions": 64}
        model, batch_size, count = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)), 32, 4
    x, y, count = x.to(device), y.to(device), probes or count
    return Workload(model.to(device), TensorDataset(x[count:], y[count:]), (x[:count], y[:count]), batch_size)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=1e-3)


def fresh_resnet():
    """The resnet workload's model, with weights from the present state of torch's generator."""
    with torch.random.fork_rng():
        model = workload("resnet").model
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    return model


def cosine_momentum(steps):
    """The resnet's optimizer, which steps its own schedule."""

    def momentum(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=5e-4)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        optimizer.register_step_post_hook(lambda *_: schedule.step())
        return optimizer

    return momentum


def training(work: Workload, steps: int, make_optimizer: Callable = sgd, options: dict | None = None):
    """Train a copy of the model, tracked if there are `options`. Yields None after each step, and last the Run."""
    model = copy.deepcopy(work.model)
    optimizer, loader = make_optimizer(model.parameters()), work.loader(steps)
    yield None
    tracker = None if options is None else lpk.Tracker(model, optimizer, sample_losses, **options)
    for x, y in loader if tracker is None else tracker.watch(loader):
        optimizer.zero_grad()
        F.cross_entropy(logits(model, x).flatten(0, -2), y.flatten()).backward()
        optimizer.step()
        yield None
    if tracker is not None:
        tracker.close()
        yield tracker.result()


def interleaved(trainings: dict, turn: int = 10):
    """Advance each training by `turn` steps in rotation. Returns the seconds that each took, and what it last gave."""
    seconds, results, running = dict.fromkeys(trainings, 0.0), {}, dict(trainings)
    states = dict.fromkeys(trainings, torch.get_rng_state())
    for generator in running.values():
        next(generator)  # copying the model is not timed
    while running:
        for name, generator in list(running.items()):
            torch.set_rng_state(states[name])
            start = time.perf_counter()
            try:
                for _ in range(turn):
                    results[name] = next(generator)
            except StopIteration:
                del running[name]
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name] += time.perf_counter() - start
            states[name] = torch.get_rng_state()
    return seconds, results
