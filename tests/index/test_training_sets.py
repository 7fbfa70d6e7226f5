"""Column i is sample i, and has the same sketch, however the training set is given."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    default_collate,
)

import lpk
from tests import reference
from tests.index.problems import SMALL_BUDGET, Problem, assert_within_float16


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


def test_a_random_data_set_is_drawn_alike_when_it_is_opened_again_and_no_generator_moves(tmp_path):
    problem, found = Problem.of(), []
    for seed in (1, 2):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        found.append(problem.values(train=Augmented(*problem.train), folder=tmp_path, memory_budget=SMALL_BUDGET))
        (tmp_path / "lpk-shard-000002.safetensors").unlink()
        drawn = torch.rand(()), np.random.rand(), random.random()
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        assert drawn == (torch.rand(()), np.random.rand(), random.random())
    assert torch.equal(*found) and reference.worst_entry(found[0], problem.alignment()) > 0.01


def test_a_stream_that_can_be_read_only_once_is_refused():
    problem = Problem.of()
    with pytest.raises(lpk.LPKError, match="had 30 samples, and fewer when it was read again"):
        problem.index(train=Stream(iter(TensorDataset(*problem.train))))
