"""Slow, obvious float64 references. They use autograd a sample at a time, and nothing from lpk."""

import copy

import torch


def take(batch, rows):
    if isinstance(batch, dict):
        return {key: take(value, rows) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return tuple(take(value, rows) for value in batch)
    return batch[rows]


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def flat_gradient(model, loss, retain_graph=False):
    model.zero_grad()
    loss.backward(retain_graph=retain_graph)
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in trainable(model))


def jacobian(model, loss_fn, batch):
    """One row per sample, at the model's present weights and mode."""
    count = len(loss_fn(model, batch))
    samples = (take(batch, slice(i, i + 1)) for i in range(count))
    return torch.stack([flat_gradient(model, loss_fn(model, sample).sum()) for sample in samples])


def tangent_kernel(model, loss_fn, a, b):
    model = copy.deepcopy(model).eval()
    return jacobian(model, loss_fn, a) @ jacobian(model, loss_fn, b).T


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
