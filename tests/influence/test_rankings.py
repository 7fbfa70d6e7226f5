import dataclasses

import numpy as np
import pytest
import torch

from lpk import LPKError, influence
from tests.influence.blobs import blobs, train


@pytest.fixture(scope="module")
def data():
    torch.manual_seed(0)
    return blobs(60, flipped=4)


@pytest.fixture(scope="module")
def run(data):
    return train(data, blobs(6))[0]


@pytest.mark.parametrize("probe", [None, 2, -1, np.int64(3), torch.tensor(4)])
@pytest.mark.parametrize("count", [3, 1000])
def test_rankings_match_a_sorted_list(run, probe, count):
    row = (sum(run.contributions) / 6 if probe is None else run.contributions[probe]).tolist()
    pairs = sorted((value, sample) for sample, value in enumerate(row))
    expected = {
        influence.helpful: [pair for pair in pairs if pair[0] < 0],
        influence.harmful: [pair for pair in reversed(pairs) if pair[0] > 0],
    }
    for rank, pairs in expected.items():
        table = rank(run, probe, count=count)
        assert table.keys.tolist() == [sample for _, sample in pairs[:count]]
        assert table.contributions.tolist() == pytest.approx([value for value, _ in pairs[:count]])


def test_a_copy_of_the_probe_helps_most_and_its_mislabelled_copy_harms_most():
    x, y = blobs(30)
    x[7] = x[19] = torch.tensor([0.0, 0, 0, 4])
    y[7], y[19] = 1, 2
    run, _ = train((x, y), (x[[7]], y[[7]]))
    assert (influence.helpful(run, 0).keys[0], influence.harmful(run, 0).keys[0]) == (7, 19)


@pytest.mark.parametrize("form", [list, np.array, lambda names: np.array(names, dtype=object)[:, None]])
def test_totals_add_up_by_group(run, form):
    sources = ["web", "books", "web", "$x$"] * 15
    table = influence.totals(run, form(sources), 1)
    assert table.keys.tolist() == ["$x$", "books", "web"]
    for key, total in zip(table.keys, table.contributions, strict=True):
        assert total == pytest.approx(sum(run.contributions[1, i] for i in range(60) if sources[i] == key))


@pytest.mark.parametrize("form", [list, set, torch.tensor, lambda ids: np.isin(np.arange(60), ids)])
def test_one_part_among_some_samples(run, data, form):
    ids, row = [59, 2, 3, 10, 17, 4], run.parts["output"][3]
    options = {"part": "output", "among": form(ids)}
    found = [rank(run, 3, **options).keys.tolist() for rank in (influence.helpful, influence.harmful)]
    assert found[0] + found[1][::-1] == sorted(ids, key=row.__getitem__) and all(found)
    table = influence.totals(run, np.arange(60) // 10, 3, **options)
    assert table.keys.tolist() == [0, 1, 5] and "in the part 'output'" in repr(table)
    torch.testing.assert_close(table.contributions, torch.stack([row[2:5].sum(), row[10] + row[17], row[59]]))
    assert not influence.helpful(run, part="rest", among=[]) and not influence.totals(run, data[1], among=[])


def test_a_table_converts_and_states_its_sign_and_unit(run, data):
    table = influence.totals(run, data[1])
    assert table.to_numpy().tolist() == list(zip([0, 1, 2], table.contributions.tolist(), strict=True))
    assert "loss units; negative lowered the loss" in repr(table)
    assert repr(influence.totals(run, range(60))).endswith("and 30 more")
    pytest.importorskip("pandas")
    top = influence.helpful(run, 0, count=2)
    assert top.to_pandas().to_dict("list") == {"sample": top.keys.tolist(), "contribution": top.contributions.tolist()}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: influence.helpful(run, 6), "from 0 to 5"),
        (lambda run: influence.helpful(run, 1.0), "from 0 to 5"),
        (lambda run: influence.harmful(run, count=0), "count=0"),
        (lambda run: influence.harmful(run, part="head"), "choose one of 'output', 'rest'"),
        (lambda run: influence.harmful(run, among=[-1, 60]), "from -1 to 60"),
        (lambda run: influence.harmful(run, among=[True, False]), "a boolean for each of the 60"),
        (lambda run: influence.harmful(run, among=[0, 1] * 30), "pass it as booleans"),
        (lambda run: influence.totals(run, [1, 2]), "each of the 60 training samples"),
        (lambda run: influence.totals(run, ["a", None] * 30), "none missing"),
        (lambda run: influence.core_set(run, 30), "between 0 and 1"),
        (lambda run: influence.core_set(run, 0.8, skip=0.3), "more than all samples"),
        (lambda run: influence.core_set(dataclasses.replace(run, times_seen=torch.zeros(60)), 0.5), "Train first"),
        (lambda run: influence.helpful(train(blobs(6), None, steps=1)[0]), "no probes"),
    ],
)
def test_refusals(run, call, message):
    with pytest.raises(LPKError, match=message):
        call(run)
