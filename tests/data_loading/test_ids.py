"""Loaders, collators and loops that could give rows the wrong ids."""

import contextlib
import queue
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import lpk
from tests import reference
from tests.models import cross_entropy, floats, mlp
from tests.training import has_global_hooks, sgd

pytestmark = pytest.mark.filterwarnings(
    "error:The loop trains", "ignore:This DataLoader will create", "ignore:'set_vital"
)
torch.manual_seed(0)
SAMPLES, PROBES = list(zip(*floats(4)(12), strict=True)), floats(4)(2)
INDEX = {float(x[0]): number for number, (x, _) in enumerate(SAMPLES)}


def checked(loop):
    """Runs `loop(tracker, step)`. Each sample's first feature tells the reference its id."""
    torch.manual_seed(0)
    model = mlp().double()
    optimizer = sgd(model.parameters())
    account = reference.Account(model, optimizer, cross_entropy, PROBES, len(SAMPLES), reference.LEFT)

    def step(*batches):
        optimizer.zero_grad()
        for batch in batches:
            losses = cross_entropy(model, batch)
            account.share([INDEX[value] for value in batch[0][:, 0].tolist()], losses, 1 / len(losses))
            losses.mean().backward()
        optimizer.step()

    with lpk.Tracker(model, optimizer, cross_entropy, PROBES, quadrature="left", num_samples=12) as tracker:
        loop(tracker, step)
    run = tracker.result()
    assert reference.worst_entry(run.contributions, account.contributions) < 1e-9 and not run.stopped
    return run


def watched(loader):
    return checked(lambda tracker, step: [step(batch) for batch in tracker.watch(loader) if batch])


def by_value(rows):
    return default_collate(sorted(rows, key=lambda row: float(row[0][1])))


def sorted_in_place(rows):
    rows.sort(key=lambda row: float(row[0][1]))
    return default_collate(rows)


def sorted_afterwards(rows):
    x, y = default_collate(rows)
    return x[order := x[:, 1].argsort()], y[order]


def shuffled(rows):
    return default_collate(random.sample(rows, len(rows)))


def dropping(rows):
    return default_collate([row for row in rows if row[0][1] < 1] or rows)


def repeating(rows):
    return default_collate([*rows[1:], rows[-1], rows[1]])


@pytest.mark.parametrize("collate", [by_value, sorted_in_place, sorted_afterwards, shuffled, dropping, repeating])
def test_a_collator_that_moves_rows_is_followed(collate):
    assert not watched(DataLoader(SAMPLES, 4, shuffle=True, collate_fn=collate)).notes


def test_a_collator_is_followed_in_workers_that_outlive_the_tracker():
    loader = DataLoader(SAMPLES, 4, shuffle=True, collate_fn=by_value, num_workers=1, persistent_workers=True)
    for _ in range(2):
        assert not watched(loader).notes
        assert [len(batch[0]) for batch in loader] == [4] * 3
    assert loader.collate_fn is by_value


def test_a_stream_with_a_collator_that_sorts():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(SAMPLES)

    assert not watched(DataLoader(Stream(), 5, collate_fn=by_value)).notes


def with_noise(rows):
    x, y = default_collate(rows)
    return torch.cat([x[:, :1], x[:, 1:] + torch.rand(len(x), 3)], 1), y


def test_a_random_collator_is_noted_and_is_called_once_for_each_batch():
    calls = []
    run = watched(DataLoader(SAMPLES, 6, collate_fn=lambda rows: calls.append(None) or with_noise(rows)))
    assert len(calls) == 2 and "ids are unchecked" in run.notes[0]


def test_a_collator_that_cannot_be_followed_is_refused_before_the_step():
    with pytest.raises(lpk.LPKError, match="collate_fn reorders.*observe"):
        watched(DataLoader(SAMPLES, 6, collate_fn=lambda rows: with_noise(sorted(rows, key=lambda row: int(row[1])))))
    with pytest.raises(lpk.LPKError, match="5 samples, and there are 6 ids.*collate_fn.*observe"):
        watched(DataLoader(SAMPLES, 6, collate_fn=lambda rows: with_noise(rows[1:])))


@pytest.mark.parametrize("workers", [0, 1])
def test_other_passes_over_the_loader_change_nothing(workers):
    loader = DataLoader(SAMPLES, 4, shuffle=True, num_workers=workers)

    def loop(tracker, step):
        for batch in tracker.watch(loader):
            next(iter(loader))
            step(batch)
        for first, second in zip(tracker.watch(loader), tracker.watch(loader), strict=True):
            step(first, second)

    assert checked(loop).times_seen.tolist() == [3] * 12


def test_empty_batches_and_a_sampler_without_a_length():
    lists = [[0, 3], [], [5], [1, 2, 7]]
    assert (
        watched(
            DataLoader(SAMPLES, batch_sampler=iter(lists), collate_fn=lambda r: r and default_collate(r))
        ).times_seen.sum()
        == 6
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_that_goes_on_after_a_corrupt_sample(workers):
    class Corrupt(list):
        def __getitem__(self, index):
            if index == 3:
                raise OSError
            return SAMPLES[index]

    def loop(tracker, step):
        batches = iter(tracker.watch(DataLoader(Corrupt(SAMPLES), 2, num_workers=workers)))
        for _ in range(6):
            with contextlib.suppress(OSError):
                step(next(batches))

    assert checked(loop).times_seen.sum() == 10


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_saved_while_watched_and_resumed_in_mid_epoch(workers):
    def loop(tracker, step):
        before, after = (StatefulDataLoader(SAMPLES, 2, shuffle=True, num_workers=workers) for _ in range(2))
        step(next(iter(tracker.watch(before))))
        after.load_state_dict(before.state_dict())
        for batch in tracker.watch(after):
            step(batch)

    assert checked(loop).times_seen.tolist() == [1] * 12


CUTS = {
    "split": lambda x, y: zip(x.split(4), y.split(4), strict=True),
    "slices": lambda x, y: [(x[start : start + 2], y[start : start + 2]) for start in range(0, 6, 2)],
    "a cut of a cut": lambda x, y: zip(x.clone()[1:].chunk(2), y[1:].chunk(2), strict=True),
    "a filter": lambda x, y: [(x[y != 1], y[y != 1])],
    "cuts that are joined again": lambda x, y: [(torch.cat(x.split(2)[::-1]), torch.cat(y.split(2)[::-1]))],
    "a figure of a part": lambda x, y: [(x + 0 * x[:1] * x[y != 1].std(), y)],
    "a part and a figure of the whole": lambda x, y: [(x[2:].type_as(x) + 0 * x.mean(0), y[2:])],
    "a shuffle and noise": lambda x, y: [(0 * torch.randn_like(x) + x.roll(1, 0), y.roll(1, 0))],
    "a shuffle": lambda x, y: [(x[order := torch.randperm(6)], y[order])],
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("accumulates", [True, False])
def test_a_loop_that_cuts_a_watched_batch(cut, accumulates):
    def loop(tracker, step):
        for x, y in tracker.watch(DataLoader(SAMPLES, 6, shuffle=True)):
            for parts in [CUTS[cut](x, y)] if accumulates else zip(CUTS[cut](x, y)):
                step(*parts)

    checked(loop)


def test_the_last_batch_trained_on_again():
    def loop(tracker, step):
        last = None
        for batch in tracker.watch(DataLoader(SAMPLES, 4)):
            step(batch)
            step(last or batch)
            last = batch

    assert checked(loop).times_seen.tolist() == [3] * 4 + [2] * 4 + [1] * 4


@pytest.mark.parametrize("ids", [np.uint16([3, 1]), np.uint64([3, 1]), torch.tensor([3, 1], dtype=torch.uint32)])
def test_unsigned_ids(ids):
    batch = default_collate([SAMPLES[3], SAMPLES[1]])
    checked(lambda tracker, step: (tracker.observe(batch, ids), step(batch)))


def test_a_loader_that_is_watched_in_a_prefetch_thread():
    def loop(tracker, step):
        for _ in range(2):
            loader, batches = tracker.watch(DataLoader(SAMPLES, 2)), queue.Queue(3)
            thread = threading.Thread(target=lambda: [batches.put(b) for b in (*loader, None)], daemon=True)  # noqa: B023
            thread.start()
            for x, y in iter(batches.get, None):
                step((x.view(-1, 4), y))

    assert checked(loop).times_seen.tolist() == [2] * 12
    assert not torch.overrides._get_current_function_mode_stack() and not has_global_hooks()


def test_a_whole_loop_in_another_thread():
    def loop(tracker, step):
        thread = threading.Thread(target=lambda: [step(batch) for batch in tracker.watch(DataLoader(SAMPLES, 4))])
        thread.start(), thread.join()

    assert checked(loop).times_seen.tolist() == [1] * 12
