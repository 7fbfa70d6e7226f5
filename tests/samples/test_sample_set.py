import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import lpk

EVEN = [[1, 2, 3], [2, 3, 4], [4, 5, 6]]


def summed(model, tokens):
    return (model(tokens).square().sum(2) * (tokens > 0)).sum(1)


def over_the_mean_length(model, tokens):
    return summed(model, tokens) / (tokens > 0).sum(1).double().mean()


def kernel_of(loss_fn, sequences):
    loader = DataLoader(list(map(torch.tensor, sequences)), 3, collate_fn=lambda rows: pad_sequence(rows, True))
    torch.manual_seed(0)
    return lpk.loss_tangent_kernel(nn.Embedding(10, 4).double(), loss_fn, loader)


@pytest.mark.parametrize(
    ("loss_fn", "later", "message"),
    [
        (summed, [[1, 2, 3, 4], [1, 99, 3, 4]], "loss_fn failed on a with IndexError"),
        (over_the_mean_length, [[1, 2, 3, 4, 5, 6], [1, 2], [3, 3, 3]], "beside other samples"),
    ],
)
def test_a_fault_that_only_a_later_batch_shows_is_named(loss_fn, later, message):
    with pytest.raises(lpk.LPKError, match=message):
        kernel_of(loss_fn, EVEN + later)


def test_a_later_batch_may_have_fewer_losses_than_rows():
    later = [[1, 2, 3, 4], [3, 3, 3, 3]]
    found = kernel_of(lambda model, tokens: summed(model, tokens[tokens.any(1)]), [*EVEN, [0], *later])
    torch.testing.assert_close(found, kernel_of(summed, EVEN + later))
