"""A loop whose head and loss are one kernel, beside a `loss_fn` that runs the head as a module."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import reference
from tests.training import Experiment, adam, assert_matches, ids_of


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        ctx.save_for_backward(hidden, weight, labels)
        return F.cross_entropy(hidden @ weight.T, labels, reduction="none")

    @staticmethod
    def backward(ctx, grad):
        hidden, weight, labels = ctx.saved_tensors
        at_logits = grad[:, None] * ((hidden @ weight.T).softmax(1) - F.one_hot(labels, len(weight)))
        return at_logits @ weight, at_logits.T @ hidden, None


def experiment(losses, weights=(0.5, 0.125, -0.25, 1.0)):
    def loop(loop):
        for batch in loop.loader:
            own = losses(loop.model[0](batch[0]), loop.model[1].weight, batch[1])
            loop.step(batch, losses=own, weights=torch.tensor(weights, dtype=torch.float64)[: len(ids_of(batch))])

    body = nn.Sequential(nn.Linear(4, 5), nn.Dropout(0.2), nn.Tanh())
    return Experiment(loop=loop, optimizer=adam, model=nn.Sequential(body, nn.Linear(5, 3, bias=False)).double())


@pytest.mark.parametrize(
    "losses",
    [
        FusedLoss.apply,
        lambda hidden, weight, labels: F.cross_entropy(F.linear(hidden, weight), labels, reduction="none"),
        lambda hidden, weight, labels: F.cross_entropy(hidden @ weight.T, labels, reduction="none"),
    ],
    ids=["one kernel", "the same call", "another call"],
)
def test_the_head_is_credited_once(losses):
    fused = experiment(losses)
    assert_matches(fused.tracked(quadrature="trapezoid"), fused.reference())
    assert set(fused.last.tracker.parameter_paths().values()) == {"fast"}


def test_a_head_that_the_loop_holds_fixed_gets_no_credit():
    held = experiment(lambda hidden, weight, labels: FusedLoss.apply(hidden, weight.detach(), labels))
    run = held.tracked(quadrature="trapezoid")
    assert reference.worst_entry(run.contributions, held.reference().contributions) < 1e-9
    assert not run.parts["output"].any()


def test_a_kernel_with_another_loss_leaves_its_head_unattributed():
    with pytest.warns(UserWarning, match="another loss"):
        run = experiment(lambda hidden, weight, labels: FusedLoss.apply(hidden, weight, (labels + 1) % 3)).tracked()
    assert run.unattributed.all() and not run.parts["output"].any() and "head inside its loss" in run.verify().cause
