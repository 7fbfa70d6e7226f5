"""What checking the order of a custom collator's batches adds to a tracked step."""

import itertools
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate
from workloads import run_parts, sample_losses, sgd

import lpk

BATCH, STEPS, ROUNDS = 64, 10, 3


def step_seconds(make_model, samples, collate_fn):
    """The median tracked step. Runs are not interleaved, since one tracker would see the other's collator at work."""
    torch.manual_seed(0)
    optimizer = sgd((model := make_model()).parameters())
    loader = DataLoader(samples, BATCH, sampler=list(range(len(samples))) * STEPS, collate_fn=collate_fn)
    ends = []
    with lpk.Tracker(model, optimizer, sample_losses) as tracker:
        for batch in tracker.watch(loader):
            optimizer.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            optimizer.step()
            ends.append(time.perf_counter())
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


def compare(name, make_model, samples, collate_fn):
    """The default collator gets the samples as `collate_fn` leaves them, so that both train on the same batches."""
    ready = [(x.clone(), y.item()) for x, y in zip(*collate_fn(samples), strict=True)]
    settings = (ready, default_collate), (samples, collate_fn)
    rounds = [[step_seconds(make_model, *setting) for setting in settings] for _ in range(ROUNDS)]
    default, custom = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: {custom / default:.2f}x a tracked step of {1000 * default:.0f} ms with the default collator")


def labelled(inputs):
    return [(x, number % 10) for number, x in enumerate(inputs)]


def stacked(samples):
    return torch.stack([x for x, _ in samples]), torch.tensor([y for _, y in samples])


def normalized(samples):
    x, y = stacked(samples)
    return x.sub_(0.5), y


def padded(samples):
    return nn.utils.rnn.pad_sequence([x for x, _ in samples], True), torch.tensor([y for _, y in samples])


def image_model():
    layers = nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10))


def audio_model():
    layers = nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 32, 80, 16), nn.ReLU(), nn.AdaptiveAvgPool1d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10))


def images(_):
    for side in (64, 224):
        samples = labelled(torch.rand(BATCH, 3, side, side))
        compare(f"3x{side}x{side}, stacked", image_model, samples, stacked)
        compare(f"3x{side}x{side}, normalized", image_model, samples, normalized)
    samples = labelled(F.pad(torch.rand(BATCH, 1, 32, 32), (16, 16, 16, 16, 2, 0)))
    compare("3x64x64, mostly zeros, reversed", image_model, samples, lambda samples: stacked(samples[::-1]))


def audio(_):
    samples = labelled(torch.randn(length) for length in torch.randint(8000, 32000, (BATCH,)).tolist())
    compare("audio, padded", audio_model, samples, padded)
    compare("audio, sorted", audio_model, samples, lambda samples: padded(sorted(samples, key=lambda s: len(s[0]))))


if __name__ == "__main__":
    run_parts(__doc__, images, audio)
