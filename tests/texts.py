"""Texts of unequal lengths, their padding, and a loop that tracks them token by token."""

import copy

import torch
from torch import nn

import lpk
from tests import reference

LENGTHS = [3, 7, 4, 5, 3, 6, 4]


def collator(side):
    def collate(samples):
        pad = lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)  # noqa: E731
        ids = pad([sample["input_ids"] for sample in samples])
        labels, numbers = (torch.tensor([sample[key] for sample in samples]) for key in ("labels", "id"))
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels, "id": numbers}

    return collate


def texts(lengths):
    return [{"input_ids": torch.randint(1, 11, (n,)), "labels": n % 3, "id": i} for i, n in enumerate(lengths)]


def train(model, optimizer, loss_fn, loader, account=None):
    torch.manual_seed(1)
    for batch in (batch for _ in range(2) for batch in loader):
        losses = loss_fn(model, batch)
        if account is not None:
            account.share(batch["id"], losses, 1 / len(losses))
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()


def tracked(model, optimizer, loss_fn, loader, probes, **options):
    optimizer = optimizer(reference.trainable(model := copy.deepcopy(model)))
    with lpk.Tracker(model, optimizer, loss_fn, probes, quadrature="trapezoid", tokens=True, **options) as tracker:
        train(model, optimizer, loss_fn, tracker.watch(loader))
    return tracker.result()
