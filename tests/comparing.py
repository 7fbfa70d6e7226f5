"""Assertions that two runs are the same."""

import dataclasses

import torch


def assert_same(a, b):
    if dataclasses.is_dataclass(a):
        for field in dataclasses.fields(a):
            assert_same(getattr(a, field.name), getattr(b, field.name))
    elif isinstance(a, dict):
        assert list(a) == list(b)
        for key in a:
            assert_same(a[key], b[key])
    else:
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def assert_same_ledger(replayed, live):
    for name in (
        "contributions",
        "parts",
        "other",
        "unattributed",
        "kernel",
        "self_influence",
        "times_seen",
        "final_loss",
    ):
        torch.testing.assert_close(getattr(replayed, name), getattr(live, name), rtol=1e-9, atol=1e-12)
    assert replayed.fingerprints == live.fingerprints and str(replayed.bound()) == str(live.bound())
