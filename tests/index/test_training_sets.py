"""Column i is sample i, and has the same sketch, however the training set is given."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
    get_worker_info,
)

import lpk
from lpk._index.features import FeatureMaker
from lpk._index.training_set import data_bytes
from tests import reference
from tests.index.problems import SMALL_BUDGET, Problem, assert_within_float16, moved_states
from tests.models import Net, cross_entropy, floats


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        yield from self.samples


def reversing(samples):
    return default_collate(samples[::-1])


FORMS = {
    "dataset": lambda data: data,
    "list": list,
    "shuffled, with a short batch dropped": lambda data: DataLoader(data, 7, shuffle=True, drop_last=True),
    "one at a time": lambda data: DataLoader(data, 1),
    "indexed with lists": lambda data: DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 7, False)),
    "reordered by its collator": lambda data: DataLoader(data, 5, collate_fn=reversing),
    "stream": lambda data: DataLoader(Stream(data), 7),
    "reordered stream": lambda data: DataLoader(Stream(data), 25, collate_fn=reversing),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_training_set_gives_the_same_columns_and_opens_again(form, tmp_path):
    problem = Problem.of()
    options = {"train": form(TensorDataset(*problem.train)), "folder": tmp_path, "memory_budget": SMALL_BUDGET}
    assert_within_float16(found := problem.values(**options), problem.alignment())
    assert len(list(tmp_path.glob("*shard*"))) == 3
    (tmp_path / "lpk-shard-000001.safetensors").unlink()
    torch.testing.assert_close(problem.values(**options), found)


def test_texts_and_probes_go_through_the_loaders_collator_at_any_batch_size(tmp_path):
    def padded(texts):
        ids = torch.nn.utils.rnn.pad_sequence([text["ids"] for text in texts], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long()}

    problem = Problem.of("gpt2", samples=9)
    train, probes = ([{"ids": row[row > 0]} for row in data["input_ids"]] for data in (problem.train, problem.probes))
    for size, folder in ((2, tmp_path), (5, tmp_path), (5, None)):
        index = problem.index(train=DataLoader(train, size, collate_fn=padded), folder=folder)
        assert_within_float16(index.query(probes).values, problem.alignment())


class Augmented(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        return self.x[i] + (torch.randn(4) + np.random.randn() + random.random()) / 10, self.y[i]


def mark(_):
    get_worker_info().dataset.x += 0


def test_a_random_data_set_is_drawn_alike_for_any_shards_and_workers_and_no_generator_moves(tmp_path):
    problem, found = Problem.of(), []
    for seed, (folder, budget, workers) in enumerate(
        [(tmp_path, SMALL_BUDGET, 0), (tmp_path, None, 1), (None, None, 0)]
    ):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        loader = DataLoader(Augmented(*problem.train), 7, num_workers=workers, worker_init_fn=mark)
        found.append(problem.values(train=loader, folder=folder, memory_budget=budget))
        (tmp_path / "lpk-shard-000001.safetensors").unlink(missing_ok=True)
        drawn = torch.rand(()), np.random.rand(), random.random()
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        assert drawn == (torch.rand(()), np.random.rand(), random.random())
    assert all(reference.worst_entry(own, found[0]) < 1e-5 for own in found)
    assert reference.worst_entry(found[0], problem.alignment()) > 0.01


def test_row_z_is_probe_z_whatever_the_sampler_and_the_collator():
    problem = Problem.of()
    dataset, groups = TensorDataset(*problem.train), torch.arange(30) // 10
    index = problem.index(train=DataLoader(dataset, 7, collate_fn=reversing))
    expected = index.query(problem.train).values
    of_batches = DataLoader([reference.take(problem.train, rows) for rows in (slice(9), slice(9, 30))], None)
    for probes in (dataset, DataLoader(dataset, 4, shuffle=True), of_batches):
        assert_within_float16(index.query(probes).values, expected)
        assert_within_float16(index.query(probes, probe_groups=groups).values, expected.view(3, 10, 30).mean(1))
    with pytest.raises(lpk.LPKError, match="For probes, collate_fn reorders, drops"):
        index.query(DataLoader(dataset, 4, collate_fn=lambda samples: default_collate(samples[1:])))


def test_a_sampler_that_holds_samples_out_is_warned_of_and_ragged_samples_are_refused():
    problem = Problem.of()
    with pytest.warns(UserWarning, match="draws 20 of the data set's 30"):
        problem.index(train=DataLoader(TensorDataset(*problem.train), 8, sampler=SubsetRandomSampler(range(20))))
    with pytest.raises(lpk.LPKError, match="train could not be made into batches.*right collator"):
        problem.index(train=[(torch.ones(length), 0) for length in (4, 5)])


def test_long_samples_after_short_ones_are_held_and_run_within_the_budget(monkeypatch):
    def attend(m, x):
        return m.out(((hidden := m.inner(x)) @ hidden.mT).softmax(2).mean(1)[:, None] @ hidden)[:, 0]

    def loss_fn(model, batch):
        attention.append(len(batch[0]) * batch[0].shape[1] ** 2 * 8)
        return cross_entropy(model, batch)

    model, attention = Net(attend, inner=torch.nn.Linear(100, 2), out=torch.nn.Linear(2, 3)).double(), []
    samples = [(torch.randn(length, 100).double(), 0) for length in [4] * 16 + [400] * 16]
    held, call, budget = [], FeatureMaker.__call__, 2**24
    monkeypatch.setattr(
        FeatureMaker, "__call__", lambda *args: held.append(sum(map(data_bytes, args[1]))) or call(*args)
    )
    lpk.build_index(model, loss_fn, DataLoader(samples, 1), width=1024, memory_budget=budget)
    assert len(held) > 1 and max(held) <= budget / 16 and max(attention) <= budget / 4


def test_a_stream_that_can_be_read_only_once_is_refused():
    problem = Problem.of()
    with pytest.raises(lpk.LPKError, match="had 30 samples, and fewer when it was read again"):
        problem.index(train=Stream(iter(TensorDataset(*problem.train))))


def test_a_loss_fn_that_fails_on_a_single_sample_serves_to_build_and_to_open(tmp_path):
    def squeezing(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]).squeeze(), batch[1], reduction="none")

    model, (x, y) = torch.nn.Linear(4, 1).double(), floats(4)(60)
    data = x, y.clamp(max=1).double()
    problem = Problem(model, squeezing, DataLoader(TensorDataset(*data), 3), data, moved_states(model))
    assert torch.equal(problem.values(folder=tmp_path), problem.values(folder=tmp_path))
