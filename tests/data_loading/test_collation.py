"""What the check of a collator reads from its batch: the order of the samples, or that it cannot tell."""

import numpy as np
import pytest
import torch
from torch import nn

from lpk._data import byte_search
from lpk._data.collation import DISORDERED, UNCHECKED, CheckedCollator

TOKENS = [{"ids": ids, "label": label} for ids, label in [([5, 6], 0), ([7, 8, 9], 1), ([9], 1), ([6, 5], 0)]]
EDITED = list(torch.arange(32.0).view(8, 4))
REVIEWS = [{"text": "abcd"[k], "label": k % 2, "verified": k // 2} for k in range(4)]


def padded(rows, side="right", time_first=False):
    ids = [torch.tensor([1, *row["ids"], 2]) for row in rows]
    return {"ids": nn.utils.rnn.pad_sequence(ids, not time_first, padding_side=side), "y": [r["label"] for r in rows]}


def with_extras(rows):
    return padded(rows) | {"types": torch.zeros(len(rows), 5).long(), "shared": rows[0]["shared"]}


def tokenized(rows):
    return torch.tensor([[len(text), ord(text[0])] for text, _ in rows]), torch.tensor([label for _, label in rows])


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 3, 0, 2], [0, 1, 3], [0, 1, 1, 3]])
@pytest.mark.parametrize(
    ("samples", "collate"),
    [
        (TOKENS, padded),
        (TOKENS, lambda rows: padded(rows, "left")),
        (TOKENS, lambda rows: torch.tensor([[token for row in rows for token in row["ids"]]])),
        (TOKENS, list),
        ([np.arange(k, 9.0) for k in range(4)], lambda rows: [torch.tensor(row).float() for row in rows]),
        ([("a", 0), ("ab", 0), ("b", 1), ("ba", 1)], lambda rows: tuple(zip(*rows, strict=True))),
    ],
)
def test_the_order_is_read_from_batches_of_any_form(samples, collate, order):
    assert CheckedCollator(lambda rows: collate([rows[place] for place in order]))(samples).order == order


@pytest.mark.parametrize(
    ("samples", "collate", "verdict"),
    [
        (TOKENS, lambda rows: padded(rows[::-1], time_first=True), [3, 2, 1, 0]),
        (list(torch.randn(3, 2, 4)), lambda rows: torch.stack(rows[::-1], 1).flatten(0, 1), [2, 1, 0]),
        ([TOKENS[0], TOKENS[0], TOKENS[1]], padded, [0, 1, 2]),
        ([("bb", 0), ("a", 1), ("ccc", 1)], tokenized, UNCHECKED),
        ([("bb", 0), ("a", 1), ("ccc", 1)], lambda rows: tokenized(sorted(rows)), DISORDERED),
        ([{**row, "types": [0] * len(row["ids"]), "shared": [4, 4]} for row in TOKENS], with_extras, [0, 1, 2, 3]),
        (
            TOKENS[:3],
            lambda rows: (padded(rows[::-1])["ids"], torch.tensor([row["label"] for row in rows])),
            DISORDERED,
        ),
        (EDITED, lambda rows: torch.stack(rows).clamp(max=30), UNCHECKED),
        (EDITED, lambda rows: (torch.stack(rows) / 2, torch.stack(rows).roll(1, 0)), UNCHECKED),
        (
            TOKENS,
            lambda rows: [row["ids"][-1:] + [0] if len(row["ids"]) > 2 else row["ids"] for row in rows],
            UNCHECKED,
        ),
        (REVIEWS, lambda rows: {"labels": torch.tensor([row["label"] for row in rows])}, UNCHECKED),
        (REVIEWS, lambda rows: {"labels": torch.tensor([row["verified"] for row in rows]) * 1.0}, UNCHECKED),
        (REVIEWS, lambda rows: {"labels": 1 - torch.tensor([row["label"] for row in rows])}, UNCHECKED),
        (
            [(row, str(row)) for row in EDITED],
            lambda rows: (torch.stack([x for x, _ in rows]).sin(), [n for _, n in rows]),
            UNCHECKED,
        ),
        ([object(), object()], lambda rows: torch.ones(2), UNCHECKED),
    ],
)
def test_verdicts_on_a_collator(samples, collate, verdict):
    assert CheckedCollator(collate)(samples).order == verdict


def order_of(samples, collate):
    return CheckedCollator(collate)(samples).order


def one_hot(places):
    return list(nn.functional.one_hot(torch.tensor(places), 5000).float())


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 2, 1, 3], [3, 3, 0]])
@pytest.mark.parametrize(
    "collate",
    [
        torch.stack,
        torch.cat,
        lambda rows: torch.stack(rows).bfloat16(),
        lambda rows: torch.stack([row.view(50, 100).T.contiguous().T for row in rows]),
        lambda rows: nn.functional.pad(torch.stack(rows), (3, 40), value=2.0),
    ],
)
def test_large_samples_that_differ_in_one_element_are_told_apart(collate, order):
    samples = [torch.zeros(5000), *one_hot([1234, 1235, 4999])]
    assert order_of(samples, lambda rows: collate([rows[place] for place in order])) == order


@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize("place", [0, 777, 2500, 4999])
def test_one_edited_element_anywhere_leaves_the_order_unproved(place, padding):
    def collate(rows):
        batch = torch.stack(rows)
        batch[2, place] += 1
        return nn.functional.pad(batch, (padding, padding))

    assert order_of(list(torch.rand(4, 5000)), collate) == UNCHECKED


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [torch.Tensor.clone, torch.Tensor.numpy])
def test_samples_that_are_edited_in_place_are_compared_as_they_were(kind, dtype):
    def swapping(rows):
        rows = list(map(torch.as_tensor, rows))
        rows[0][:], rows[1][:] = rows[1].clone(), rows[0].clone()
        batch = torch.stack(rows).to(dtype)
        rows[2].zero_()
        return batch

    assert order_of(list(map(kind, one_hot([5, 6, 7]))), swapping) == [1, 0, 2]


def test_samples_of_unusual_types_and_layouts():
    def reverse(rows):
        return torch.tensor(np.array(rows[::-1]))

    assert order_of([0, 0.5, 1], reverse) == [2, 1, 0]
    assert order_of([np.float32([[k, 1]])[::-1] for k in range(3)], reverse) == [2, 1, 0]
    assert order_of([np.broadcast_to(k + 0.5, 4) for k in range(3)], reverse) == [2, 1, 0]
    assert order_of([torch.ones(k) for k in range(3)], lambda rows: [row.double() for row in rows[::-1]]) == [2, 1, 0]


def test_edges_that_are_joined_sideways_are_not_taken_for_two_samples():
    edges = torch.arange(32).view(8, 2, 2)
    edges[1, 0], edges[2, 1] = edges[0, 1], edges[3, 0]  # so each row of the batch holds a sample by chance
    assert order_of(list(edges), lambda rows: torch.cat(rows, 1)) == UNCHECKED


@pytest.mark.parametrize("side", ["left", "right"])
def test_following_a_shuffle_takes_a_few_comparisons_for_each_sample(side, monkeypatch):
    calls, holds = [], byte_search._holds
    monkeypatch.setattr(byte_search, "_holds", lambda *pair: calls.append(None) or holds(*pair))
    samples, order = (
        [{"ids": torch.randint(9999, (5 + k,)).tolist(), "label": 0} for k in range(200)],
        torch.randperm(200),
    )
    assert order_of(samples, lambda rows: padded([rows[place] for place in order], side)) == order.tolist()
    assert len(calls) < 10 * len(samples)
