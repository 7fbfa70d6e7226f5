"""A tape gives what its function would, or is not used."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lpk._data.batches import tensors
from lpk._gradients.forms.terms import Factors
from lpk._tapes.cache import Tapes

OUTSIDE = torch.zeros(3)


def through_views(x):
    copy = x.clone()
    copy.T[1:].mul_(2)
    copy.data[0, 0] = 5
    made = torch.tensor([1.0, 2.0, 3.0]).add_(x[0])
    return {"a": [Factors(copy[None], x[None, 1:].clone().squeeze_(0), 3)], "b": (made, None, 2)}


def with_autograd(x):
    with torch.enable_grad():
        own = x.clone().requires_grad_()
        return torch.autograd.grad(F.softplus(own @ own.T)[1:].sum(), own)


def with_an_idle_draw(x):
    torch.rand(())
    return x.clone()[2:] * OUTSIDE


class ThroughNumpy(torch.autograd.Function):
    forward = staticmethod(lambda context, x: (context.save_for_backward(x), x.sin())[1])
    backward = staticmethod(
        lambda context, grad: grad * torch.tensor(np.cos(context.saved_tensors[0].detach().numpy()))
    )


def with_numpy_in_the_backward_pass(x):
    with torch.enable_grad():
        return torch.autograd.grad(ThroughNumpy.apply(own := x.clone().requires_grad_()).sum(), own)


def seeded(x):
    return x + torch.randn(3, generator=torch.Generator().manual_seed(0))


def writing_outside(x):
    return OUTSIDE.copy_(x[0]).clone()


def with_running_statistics(x):
    F.batch_norm(x, mean := OUTSIDE.clone(), torch.ones(3), training=True)
    return mean


def recovering(x):
    try:
        return torch.linalg.cholesky(x[:1, :1])
    except RuntimeError:
        return x[:1, :1]


TAPED = [through_views, with_autograd, with_an_idle_draw, with_running_statistics, lambda x: x * bool((x < 9).all())]
UNTAPED = [
    with_numpy_in_the_backward_pass,
    seeded,
    writing_outside,
    lambda x: x * x.tolist()[0][0],
    lambda x: x * float(x[0, 0]),
    lambda x: x[0] * torch.tensor([(x < 9).sum()]),
    lambda x: x[0] * torch.LongTensor([(x < 9).sum()]),
    lambda x: x[:, [(x > 9).sum()]],
    lambda x: x.to_sparse().sum(),
    lambda x: x.view(torch.int32) + 1,
]
BY_VALUE = [lambda x: x + 1 if x[0, 0] > -1 else x - 1, lambda x: x * len((x > 2).nonzero()), recovering]


@pytest.mark.parametrize("function", TAPED + UNTAPED + BY_VALUE)
def test_each_result_is_the_functions_own(function):
    tapes, data, results = Tapes(torch.device("cpu")), torch.randn(40, 4, 3), []
    with torch.no_grad():
        for x in data:  # each at another offset
            OUTSIDE.copy_(x[1])
            results.append((tapes.run("key", lambda: function(x), [x]), function(x)))  # noqa: B023
    for found, expected in results:
        assert type(found) is type(expected) and len(tensors(found)) == len(tensors(expected)) > 0
        assert all(map(torch.equal, tensors(found), tensors(expected)))
    assert function in BY_VALUE or tapes.replays == (35 if function in TAPED else 0)


def test_another_key_shape_or_stride_has_a_tape_of_its_own():
    tapes, x = Tapes(torch.device("cpu")), torch.randn(3, 3)
    for _ in range(7):
        for factor, own in ((1, x), (2, x), (1, x.T), (1, x[:2]), (1, x.double())):
            assert torch.equal(tapes.run(factor, lambda: own[1] * factor, [own]), own[1] * factor)  # noqa: B023
    assert tapes.replays == 10


def test_inputs_are_not_confused_where_they_shared_memory():
    tapes = Tapes(torch.device("cpu"))
    for run in range(8):
        a = torch.randn(3)
        b = a.detach() if run < 6 else torch.randn(3)
        assert torch.equal(tapes.run("key", lambda: a * 2 - b, [a, b]), a * 2 - b)  # noqa: B023


def test_a_copy_that_is_returned_stays_a_copy():
    tapes = Tapes(torch.device("cpu"))
    for _ in range(7):
        x = torch.randn(3)
        assert tapes.run("key", x.clone, [x]).data_ptr() != x.data_ptr()
    assert tapes.replays
