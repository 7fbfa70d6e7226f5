"""A step's record shares no memory with anything that training goes on to change."""

import pytest
import torch
from torch import nn

import lpk
from tests.models import Net, mlp
from tests.training import Experiment, adam, assert_matches, momentum, sgd


def zeroed_in_place(loop):
    for batch in (batch for _ in range(2) for batch in loop.loader):
        loop.optimizer.zero_grad(set_to_none=False)
        loop.weighted(batch).backward()
        nn.utils.clip_grad_norm_(loop.model.parameters(), 0.05)
        loop.optimizer.step()


def wipes_its_activations(loop):
    for batch in loop.loader:
        loop.step(batch)
        loop.model.kept.pop().detach().zero_()


def keeps_hidden(m, x):
    m.kept[:] = [m.first(x).tanh()]
    return m.out(m.kept[0])


MODELS = {
    "the gradient is the share": lambda: Net(
        lambda m, x: m.out((x + m.shift).tanh()), shift=torch.zeros(1, 4), out=nn.Linear(4, 3)
    ),
    "the gradient is a factor": lambda: Net(
        lambda m, x: m.out((m.wide(x.repeat(1, 200)) + m.shift).tanh()),
        wide=nn.Linear(800, 700),
        shift=torch.zeros(1, 700),
        out=nn.Linear(700, 3),
    ),
    "a weight is a factor": lambda: Net(
        lambda m, x: m.out(m.wide(m.query.expand(len(x), -1)).tanh() * x[:, :1]),
        query=torch.randn(1, 30),
        wide=nn.Linear(30, 30),
        out=nn.Linear(30, 3),
    ),
    "mlp": mlp,
}


@pytest.mark.parametrize("optimizer", [sgd, momentum, adam])
@pytest.mark.parametrize("name", MODELS)
def test_gradients_and_weights_that_change_in_place(name, optimizer):
    model = MODELS[name]().double()
    experiment = Experiment(loop=zeroed_in_place, optimizer=optimizer, model=model, samples=2, batch_size=1)
    assert_matches(experiment.tracked(quadrature="trapezoid"), experiment.reference(clipped=True), 1e-7)


def test_activations_that_the_loop_changes_later():
    model = Net(keeps_hidden, first=nn.Linear(4, 30), out=nn.Linear(30, 3), kept=[]).double()
    Experiment(loop=wipes_its_activations, optimizer=momentum, model=model).check()


def test_a_rule_that_returns_the_optimizers_own_state():
    class Scaled(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})

        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                state = self.state[p] = self.state[p] or {"m": torch.zeros_like(p), "lr": torch.full_like(p, 0.2)}
                p -= state["lr"].mul_(0.7) * state["m"].mul_(0.9).add_(p.grad)

    def rule(optimizer):
        return {p: lpk.Update(lr=state["lr"], carry=0.9) for p, state in optimizer.state.items()}

    lpk.register_update_rule(Scaled, rule, momentum_key="m")
    assert Experiment(optimizer=Scaled).tracked(rtol=1e-6).verify().passed
