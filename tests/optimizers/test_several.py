"""Muon, and several optimizers on one model."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

import lpk
from tests import reference
from tests.models import CASES, cross_entropy, floats, mlp

needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")


def train(model, optimizers, batches, probes, step=None, **options):
    with lpk.Tracker(model, optimizers, cross_entropy, probes, num_samples=12, **options) as tracker:
        for ids, batch in batches:
            tracker.observe(batch, ids)
            model.zero_grad()
            (cross_entropy(model, batch).mean() + options.get("penalty", lambda _: 0)(model)).backward()
            (step or step_all)(optimizers)
    return tracker


def step_all(optimizers):
    for optimizer in optimizers:
        optimizer.step()


def problem(data=None, steps=6):
    data = data or floats(4)
    samples, order = data(12), [torch.randperm(12)[:4] for _ in range(steps)]
    return [(ids, reference.take(samples, ids)) for ids in order], data(3)


def polynomial(matrix, group):
    """Muon's factor on the shorter side, from the singular values, which its iteration maps one by one."""
    short = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    vectors, values, _ = torch.linalg.svd(short, full_matrices=False)
    (a, b, c), gains = group["ns_coefficients"], torch.full_like(values, 1 / matrix.norm())
    for _ in range(group["ns_steps"]):
        gains = gains * (a + b * (gains * values) ** 2 + c * (gains * values) ** 4)
    return vectors * gains @ vectors.T


def muon_reference(model, optimizers, batches, probes):
    """Every sample has a momentum of its own. Matrices are Muon's, and all else is under plain SGD at 0.1."""
    group, parameters = optimizers[0].param_groups[0], list(model.parameters())
    beta, sizes = group["momentum"], [p.numel() for p in parameters]
    momenta, contributions = torch.zeros(12, sum(sizes)).double(), torch.zeros(3, 12).double()
    kernel, influence, rounding = torch.zeros(3, 3).double(), torch.zeros(12).double(), torch.zeros(3).double()
    for ids, batch in batches:
        own, shares = reference.jacobian(model, cross_entropy, batch), torch.zeros_like(momenta)
        shares[ids] = own / len(ids)
        momenta = beta * momenta + (1 - beta) * shares
        directions = beta * momenta + (1 - beta) * shares if group["nesterov"] else momenta
        maps, is_muons = [], reference.flat(torch.full_like(p, p.ndim == 2) for p in parameters).bool()
        for p, total in zip(parameters, directions.sum(0).split(sizes), strict=True):
            if p.ndim != 2:
                maps.append(0.1 * torch.eye(p.numel()).double())
                continue
            factor, other = polynomial(total.view(p.shape), group).contiguous(), torch.eye(max(p.shape)).double()
            both = torch.kron(factor, other) if p.shape[0] <= p.shape[1] else torch.kron(other, factor)
            maps.append(group["lr"] * max(1, p.shape[0] / p.shape[1]) ** 0.5 * both)
        metric, start = torch.block_diag(*maps), reference.flat(parameters)
        moves = -torch.where(is_muons, directions, shares) @ metric
        before = reference.jacobian(model, cross_entropy, probes)
        reference.flat_gradient(model, cross_entropy(model, batch).mean())
        step_all(optimizers)
        after = reference.jacobian(model, cross_entropy, probes)
        contributions += (before + after) / 2 @ moves.T
        kernel += (before @ metric @ before.T + after @ metric @ after.T) / 2
        influence[ids] += (own @ metric * own).sum(1) / len(ids)
        decay = -group["lr"] * group["weight_decay"] * start * is_muons
        rounding += (before + after) / 2 @ (reference.flat(parameters) - start - moves.sum(0) - decay)
    return contributions, kernel, influence, rounding


def muon_and_sgd(model, **options):
    matrices, others = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices, **{"lr": 0.02} | options), SGD(others, 0.1)]


@needs_muon
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "momentum": 0.8, "weight_decay": 0.0, "ns_steps": 3}])
@pytest.mark.parametrize("case", ["mlp", "embedding", "in_place", "twice", "weight_norm"])
def test_muon_credits_as_the_reference(case, options, tmp_path):
    model, (batches, probes) = CASES[case].model(), problem(CASES[case].data)
    twin = copy.deepcopy(model)
    run = train(
        model, muon_and_sgd(model, **options), batches, probes, quadrature="trapezoid", record=tmp_path
    ).result()
    expected = muon_reference(twin, muon_and_sgd(twin, **options), batches, probes)
    assert torch.equal(reference.flat(model.parameters()), reference.flat(twin.parameters()))
    found = run.contributions, run.kernel, run.self_influence, run.other["newton_schulz"]
    assert max(map(reference.worst_entry, found, expected)) < 1e-8
    assert not run.unattributed.any() and not run.notes
    replayed = lpk.replay(tmp_path, twin, cross_entropy, probes, quadrature="trapezoid")
    assert reference.worst_entry(replayed.contributions, run.contributions) < 1e-12


@needs_muon
@pytest.mark.parametrize("rule", [None, "match_rms_adamw"])
def test_muon_verifies_in_float32_and_an_edit_of_the_weights_is_still_seen(rule):
    def data(count):
        return torch.randn(count, 64), torch.randint(3, (count,))

    def editing(optimizers):
        step_all(optimizers)
        model[2].weight.data.mul_(1.001)

    batches, probes = problem(data, 30)
    model = nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 3))
    run = train(model, muon_and_sgd(model, lr=0.003, adjust_lr_fn=rule), batches, probes, rtol=1e-3).result()
    assert run.verify().passed and not run.notes
    assert train(model, muon_and_sgd(model), batches[:3], probes, editing).result().unattributed.any()


def split(model, *makers):
    return [make(layer.parameters()) for make, layer in zip(makers, model[::2], strict=True)]


def clipping(optimizers):
    """Each has its own, and is cleared before the next one steps."""
    for optimizer, limit in zip(optimizers, (0.1, 0.2), strict=True):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], limit)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("step", [step_all, clipping, lambda optimizers: step_all(optimizers[::-1])])
def test_each_optimizers_parameters_are_credited_as_the_reference(step):
    model, (batches, probes) = mlp().double(), problem()
    makers = partial(SGD, lr=0.05, momentum=0.9), partial(AdamW, lr=0.01)
    twin = copy.deepcopy(model)
    tracker = train(model, split(model, *makers), batches, probes, step, quadrature="trapezoid")

    class Both(reference.Account):
        def follow(self, optimizers):
            self.optimizers = optimizers

        def coefficients(self, _):
            """Each optimizer's, as if it had all parameters, at those that it has."""
            found = [reference.Account.coefficients(self, make(twin.parameters())) for make in makers]
            first = torch.arange(len(self.start)) < 30
            return [torch.where(first, a, b) for a, b in zip(*found, strict=True)]

    optimizers = split(twin, *makers)
    account = Both(twin, optimizers, cross_entropy, probes, 12, reference.TRAPEZOID, clipped=step is clipping)
    for ids, batch in batches:
        account.share(ids, losses := cross_entropy(twin, batch), 1 / 4)
        twin.zero_grad()
        losses.mean().backward()
        for optimizer, limit in zip(optimizers, (0.1, 0.2), strict=True) if step is clipping else ():
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], limit)
        account.before()
        step_all(optimizers)
        account.after(optimizers[0])
    run = tracker.result()
    for name in ("contributions", "kernel", "self_influence"):
        assert reference.worst_entry(getattr(run, name), getattr(account, name)) < 1e-9
    assert len(run.history.time) == 6 and not run.unattributed.any()


def test_a_penalty_is_read_before_any_weights_move():
    def penalty(model):
        return 0.1 * (model[2].weight @ model[0].weight).square().sum()

    model, (batches, probes) = mlp().double(), problem()
    twin, sgd = copy.deepcopy(model), partial(SGD, lr=0.1)
    two = train(model, split(model, sgd, sgd), batches, probes, penalty=penalty).result()
    one = train(twin, [sgd(twin.parameters())], batches, probes, penalty=penalty).result()
    torch.testing.assert_close((two.contributions, two.other), (one.contributions, one.other), rtol=1e-9, atol=1e-12)
    assert two.other["penalty"].any() and not two.notes


def test_optimizers_may_take_turns():
    model, (batches, probes), turns = mlp().double(), problem(), iter(range(6))
    optimizers = split(model, partial(SGD, lr=0.05, momentum=0.9), partial(SGD, lr=0.1))
    run = train(model, optimizers, batches, probes, lambda both: both[next(turns) % 2].step(), rtol=1e-6).result()
    assert run.verify().passed and len(run.history.time) == 6 and not run.notes


def test_an_edit_after_a_step_that_an_optimizer_left_out_is_no_part_of_it():
    model, (batches, probes), sgd = mlp().double(), problem(), partial(SGD, lr=0.1)

    def step(optimizers):
        optimizers[0].step()
        model[2].weight.data.mul_(0.5)

    run = train(model, split(model, sgd, sgd), batches[:1], probes, step).result()
    assert run.verify().passed and "changed after the last tracked step" in run.notes[0]


def test_a_state_is_resumed():
    model, (batches, probes) = mlp().double(), problem()
    makers = partial(SGD, lr=0.05, momentum=0.9), partial(AdamW, lr=0.01)
    whole = train(twin := copy.deepcopy(model), split(twin, *makers), batches, probes).result()
    state = train(model, optimizers := split(model, *makers), batches[:3], probes).state_dict()
    with lpk.Tracker(model, optimizers, cross_entropy, probes, num_samples=12) as tracker:
        tracker.load_state_dict(state)
        for ids, batch in batches[3:]:
            tracker.observe(batch, ids)
            reference.flat_gradient(model, cross_entropy(model, batch).mean())
            step_all(optimizers)
    assert reference.worst_entry(tracker.result().contributions, whole.contributions) < 1e-12


def test_mistakes_are_named():
    model, (batches, probes), sgd = mlp().double(), problem(), partial(SGD, lr=0.1)
    with pytest.raises(lpk.LPKError, match="Two of the optimizers have the parameter 2.weight"):
        lpk.Tracker(model, [sgd(model.parameters()), sgd(model[2].parameters())], cross_entropy)
    with pytest.raises(lpk.LPKError, match="list of optimizers is empty"):
        lpk.Tracker(model, [], cross_entropy)
    with pytest.raises(lpk.LPKError, match="no update rule for Rprop"):
        lpk.Tracker(model, split(model, sgd, torch.optim.Rprop), cross_entropy, probes)
    with pytest.raises(lpk.LPKError, match="at most once after a backward pass"):
        train(model, split(model, sgd, sgd), batches, probes, lambda both: step_all([both[0], both[0]]))
