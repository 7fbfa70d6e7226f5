"""Assertions that two runs are the same, and what went wrong in one."""

import dataclasses

import torch

from lpk._run.figures import details_of
from lpk._run.selection import early_row

CLOSE = {"rtol": 1e-9, "atol": 1e-12}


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
        torch.testing.assert_close(getattr(replayed, name), getattr(live, name), **CLOSE)
    torch.testing.assert_close(*(details_of(run).loss_sums for run in (replayed, live)), **CLOSE)
    for probe in range(len(live.final_loss)):
        torch.testing.assert_close(early_row(replayed, probe), early_row(live, probe), **CLOSE)
    assert replayed.fingerprints == live.fingerprints and str(replayed.bound()) == str(live.bound())


def mishaps(run):
    """The run's notes, but for the one that any Adam without a warm-up gets."""
    return [note for note in run.notes if "warm-up" not in note]
