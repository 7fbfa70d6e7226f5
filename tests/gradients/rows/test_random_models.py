"""Models put together at random from operations that move rows about, on batches whose sizes collide."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.models import Net
from tests.training import check_collated

# Each stage takes a layer, the rows of all samples end to end, and the batch; it moves rows, and moves them back.


def plain(layer, h, batch):
    return layer(h)


def reshaped(layer, h, batch):
    rows = next(count for count in (4, 3, 2, 1) if len(h) % count == 0)
    return layer(h.reshape(rows, -1, h.shape[1])).flatten(0, 1)


def transposed(layer, h, batch):
    rows = next(count for count in (2, 3, 1) if len(h) % count == 0)
    return layer(h.reshape(-1, rows, h.shape[1]).transpose(0, 1)).permute(1, 0, 2).reshape(h.shape)


def interleaved(layer, h, batch):
    if len(h) % (count := len(batch["y"])):
        return layer(h)
    rows = h.reshape(count, -1, h.shape[1]).transpose(0, 1).flatten(0, 1)
    return layer(rows).unflatten(0, (-1, count)).transpose(0, 1).flatten(0, 1)


def samples_last(layer, h, batch):
    return (layer(h).T.tanh() * layer(h).T).T


def sorted_rows(layer, h, batch):
    order = batch["key"].argsort(stable=True)
    return layer(h[order])[order.argsort()]


def gathered(layer, h, batch):
    order = batch["key"].argsort(stable=True)[:, None].expand_as(h)
    return torch.zeros_like(h).scatter(0, order, layer(h.gather(0, order)))


def permuted_by_a_product(layer, h, batch):
    matrix = F.one_hot(batch["key"].argsort(stable=True)).to(h)
    return matrix.T @ layer(matrix @ h)


def masked(layer, h, batch):
    keep, result = batch["key"] >= 0, h.clone()
    result[keep] = layer(h[keep])
    return result


def sorted_now_and_then(layer, h, batch):
    return sorted_rows(layer, h, batch) if batch["key"].any() else layer(h)


def flipped(layer, h, batch):
    return layer(h.flip(0).roll(1, 0)).roll(-1, 0).flip(0)


def joined(layer, h, batch):
    first, second = layer(torch.cat([h, h.sin()])).chunk(2)
    return first * second


def stacked(layer, h, batch):
    return layer(torch.stack([h, h.sin()], 1)).prod(1)


def one_sample_at_a_time(layer, h, batch):
    return torch.cat([layer(rows) - layer(rows.mean(0)) / 2 for rows in h.split(batch["lengths"])])


def padded(layer, h, batch):
    rows = layer(nn.utils.rnn.pad_sequence(h.split(batch["lengths"])).cumsum(0))
    return torch.cat([rows[:length, i] for i, length in enumerate(batch["lengths"])])


def attended(layer, h, batch):
    others = batch["owner"][:, None] != batch["owner"]
    return (layer(h) @ h.T).masked_fill(others, -torch.inf).softmax(1) @ layer(h.sin())


STAGES = [plain, reshaped, transposed, interleaved, samples_last, sorted_rows, gathered, permuted_by_a_product, masked]
STAGES += [sorted_now_and_then, flipped, joined, stacked, one_sample_at_a_time, padded, attended]


def by_index(h, batch):
    return h.new_zeros(len(batch["y"]), h.shape[1]).index_add(0, batch["owner"], h)


def by_mask(h, batch):
    return torch.where((batch["owner"] == torch.arange(len(batch["y"]))[:, None])[..., None], h, 0).sum(1)


def by_view_where_even(h, batch):
    return h.view(len(batch["y"]), -1, h.shape[1]).sum(1) if len(set(batch["lengths"])) == 1 else by_index(h, batch)


def join(samples):
    x, key, y = zip(*samples, strict=True)
    lengths = [len(rows) for rows in x]
    owner = torch.repeat_interleave(torch.tensor(lengths))
    return {"x": torch.cat(x), "key": torch.cat(key), "y": torch.stack(y), "owner": owner, "lengths": lengths}


def layers(width):
    scaled = Net(lambda m, h: h * m.scale + m.shift, scale=torch.randn(width), shift=torch.randn(width))
    return nn.ModuleList(
        [nn.Linear(width, width), nn.Sequential(nn.RMSNorm(width, 0.1), nn.Linear(width, width)), scaled]
    )


sizes = st.integers(2, 4)


@pytest.mark.filterwarnings("error")
@settings(max_examples=50, phases=[Phase.generate])  # shrinking would take minutes
@given(
    stages=st.lists(st.tuples(st.sampled_from(STAGES), st.integers(0, 2)), min_size=1, max_size=3),
    pool=st.sampled_from([by_view_where_even, by_index, by_mask]),
    shape=st.tuples(sizes, sizes, sizes),
    ragged=st.booleans(),
    in_model=st.sampled_from(["all", "stages", "layers"]),
    seed=st.integers(0, 999),
)
def test_every_entry_is_right(stages, pool, shape, ragged, in_model, seed):
    """The first batch is even, and its keys move nothing. Where `ragged`, later ones have as many rows in all."""
    torch.manual_seed(seed)
    size, length, width = shape

    def samples(first):
        lengths = [length] * size
        if ragged and not first:
            lengths[0], lengths[-1] = length - 1, length + 1
        keys = [torch.zeros(count) if first else torch.randn(count) for count in lengths]
        return [(torch.randn(len(key), width).double(), key, torch.randint(width, ())) for key in keys]

    def body(m, batch):
        h = m.first(batch["x"])
        for stage, layer in stages:
            h = stage(m.layers[layer], h, batch).tanh()
        return pool(h, batch) if in_model == "all" else h

    def loss_fn(model, batch):
        h = body(model, batch) if in_model == "layers" else model(batch)
        return F.cross_entropy(h if in_model == "all" else pool(h, batch), batch["y"], reduction="none")

    model = Net(body, first=nn.Linear(width, width), layers=layers(width)).double()
    train = samples(first=True) + samples(first=False) + samples(first=False)[:-1]
    tracker = check_collated(model, train, samples(first=False), loss_fn, join, size)
    assert "general" not in tracker.parameter_paths().values()
    assert tracker.result().verify().audited_steps == 3
