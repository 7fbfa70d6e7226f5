"""Gradients that low precision has moved away from the sum of their shares."""

import pytest
import torch
from torch import nn, optim

import lpk
from tests import reference
from tests.comparing import mishaps
from tests.models import cross_entropy

OPTIMIZERS = {
    "AdamW": lambda p: optim.AdamW(p, 0.01),
    "NAdam": lambda p: optim.NAdam(p, 0.01),
    "RAdam": lambda p: optim.RAdam(p, 0.01),
    "Adamax": lambda p: optim.Adamax(p, 0.01),
    "RMSprop": lambda p: optim.RMSprop(p, 0.01, momentum=0.9),
    "Adagrad": lambda p: optim.Adagrad(p, 0.01),
}


def linear_loss(model, batch):
    return model(batch[0]).float().sum(1)


def cancelling(dtype):
    """Seven steps of two batches of two samples, each of which is its own gradient; and what they are credited with.

    Only the columns that cancel are rounded. Columns 0 and 1 do so in the first step, and column 2 in the third, and
    none of them has another gradient. Column 3 cancels in the third step too, when its second moment is large.
    """
    x, small = 64 * torch.randint(1, 5, (7, 4, 6)).float(), torch.finfo(dtype).eps / 4
    x[:, :, :3] = 0
    x[0, :, 0] = x[2, :, 2] = x[2, :, 3] = torch.tensor([1, small, -1, 0])  # to 0
    x[0, :, 1] = torch.tensor([1, 3 * small, -1, 0])  # to a third more than it is
    return x.flatten(0, 1), (x * (torch.arange(6) >= 3)).flatten(0, 1)


def trained(name="AdamW", dtype=torch.bfloat16, warm_up=False, clip=False, rows=16, **options):
    """The run of a loop that accumulates under autocast, its reference, and its model."""
    torch.manual_seed(0)
    (x, credited), probes, model = cancelling(dtype), (torch.randn(3, 6),), nn.Linear(6, rows, bias=False)
    optimizer, scaler = OPTIMIZERS[name](model.parameters()), torch.amp.GradScaler("cpu", 8.0, enabled=clip)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step > 0 or not warm_up))
    account = reference.Account(model, optimizer, linear_loss, probes, len(x), reference.TRAPEZOID)
    with lpk.Tracker(model, optimizer, linear_loss, **{"probes": probes, **options}) as tracker:
        for step in torch.arange(len(x)).split(4):
            optimizer.zero_grad()
            for ids in step.split(2):
                tracker.observe((x[ids],), ids)
                with torch.autocast("cpu", dtype):
                    loss = linear_loss(model, (x[ids],)).sum() / 4
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            factor = 100 / float(nn.utils.clip_grad_norm_(model.parameters(), 100.0)) if clip else 1.0
            account.shares[step] = credited[step].repeat(1, rows).double() * factor / 4
            account.own = [(i, credited[i].repeat(rows).double(), factor / 4) for i in step]
            scaler.step(optimizer), scaler.update(), schedule.step()
    return tracker.result(), account, model


@pytest.mark.parametrize(
    "options",
    [
        *({"name": name} for name in OPTIMIZERS),
        *({"name": name, "warm_up": True} for name in ("AdamW", "Adamax", "RMSprop")),
        {"dtype": torch.float16, "rows": 1, "clip": True},
        {"rows": 1, "clip": True},
    ],
    ids=str,
)
def test_no_sample_is_credited_with_a_coordinate_that_is_mostly_rounding(options):
    run, account, _ = trained(**options)
    assert reference.worst_entry(run.contributions, account.contributions) < 1e-4
    assert reference.worst_entry(run.self_influence, account.self_influence) < 1e-4
    assert run.verify(rtol=1e-3) and not mishaps(run)
    change = run.final_loss - run.initial_loss - run.other["weight_decay"]
    assert reference.worst_entry(run.other["rounding"], change - account.contributions.sum(1)) < 0.05


def test_self_influence_leaves_them_out_without_probes():
    run, account, _ = trained(probes=None)
    assert reference.worst_entry(run.self_influence, account.self_influence) < 1e-4


@pytest.mark.parametrize("record_as", ["shares", "batches"])
def test_a_replay_leaves_them_out(record_as, tmp_path):
    run, account, model = trained(rows=1, clip=True, record=tmp_path, record_as=record_as)
    again = lpk.replay(tmp_path, model, linear_loss, account.probes, progress=False)
    assert reference.worst_entry(again.contributions, account.contributions) < 1e-4
    assert reference.worst_entry(again.other["rounding"], run.other["rounding"]) < 1e-4


def test_the_shares_of_a_bias_that_cancel_exactly_are_not_scaled_up():
    def weighted(model, batch):
        return (model(batch[0]).float() * batch[1]).sum(1)

    model, weights = nn.Linear(1, 2), torch.tensor([[1.0, 1.0], [-1.0, 3.0]])
    model.weight.requires_grad_(False)
    optimizer, batch = optim.Adam([model.bias], 0.01), (torch.ones(2, 1), weights)
    with lpk.Tracker(model, optimizer, weighted, batch) as tracker:
        tracker.observe(batch, [0, 1])
        with torch.autocast("cpu", torch.bfloat16):
            loss = weighted(model, batch).sum()
        loss.backward()
        optimizer.step()
    expected = -0.01 * torch.outer(weights[:, 1], weights[:, 1] / 4).double()
    assert reference.worst_entry(tracker.result().contributions, expected) < 1e-4


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_a_network_verifies_and_only_its_first_steps_keep_masks(clip):
    model, x = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 4)), torch.randn(68, 32)
    optimizer, y, sizes = optim.AdamW(model.parameters()), x[:, :4].argmax(1), []
    with lpk.Tracker(model, optimizer, cross_entropy, (x[64:], y[64:])) as tracker:
        for step in torch.arange(64).split(8):
            optimizer.zero_grad()
            for ids in step.split(4):
                tracker.observe((x[ids], y[ids]), ids)
                with torch.autocast("cpu", torch.bfloat16):
                    loss = cross_entropy(model, (x[ids], y[ids])).mean() / 2
                loss.backward()
            clip(model.parameters(), 0.1)
            optimizer.step()
            sizes.append(tracker._accountant.waiting_bytes())
    assert tracker.result().verify()
    if clip is nn.utils.clip_grad_norm_:  # a clamp has factors of that size in every step
        assert sizes[0] - (sizes[-1] - sizes[-2]) >= model[0].weight.nbytes


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).mean(1)).float()


def one_long_step(edit=lambda model: None, **options):
    """One step of SGD on LayerNorm alone, over 2,048 rows. Returns the run, the probes' gradients and the shares."""
    model, batch = Normed().requires_grad_(False), (torch.randn(8, 256, 4) + torch.randn(8, 1, 4), torch.arange(8) % 2)
    optimizer = optim.SGD(model.norm.requires_grad_().parameters(), 0.01)
    gradients = reference.jacobian(model, cross_entropy, batch).double()
    optimizer.zero_grad()
    with lpk.Tracker(model, optimizer, cross_entropy, batch, quadrature="left", **options) as tracker:
        tracker.observe(batch, torch.arange(8))
        with torch.autocast("cpu", torch.bfloat16):
            loss = cross_entropy(model, batch).mean()
        loss.backward()
        edit(model)
        optimizer.step()
    return tracker.result(), gradients, reference.flat(p.grad for p in model.norm.parameters()).double()


def test_what_layer_norm_loses_in_its_sum_is_measured(tmp_path):
    run, gradients, used = one_long_step(record=tmp_path, record_as="batches")
    assert run.verify() and not run.notes
    assert reference.worst_entry(run.contributions, -0.01 * gradients @ gradients.T / 8) < 0.02
    lost = -0.01 * gradients @ (used - gradients.mean(0))
    assert (run.other["rounding"] - lost).abs().max() < 0.02 * run.contributions.sum(1).abs().max()


def test_weights_in_bfloat16_have_no_unexplained_gradient_from_long_sums():
    model, batch = Normed(), (torch.randint(3, (8, 512)), torch.arange(8) % 2)
    model.first = nn.Embedding(3, 8)
    optimizer = optim.SGD(model.bfloat16().parameters(), 0.01)
    with lpk.Tracker(model, optimizer, cross_entropy) as tracker:
        tracker.observe(batch, torch.arange(8))
        cross_entropy(model, batch).mean().backward()
        optimizer.step()
    [note] = tracker.result().notes
    assert "weights are in half precision" in note


def test_an_edit_of_layer_norms_gradient_is_not_taken_for_rounding():
    run, _, _ = one_long_step(lambda model: model.norm.bias.grad.add_(0.1 * model.norm.bias.grad.flip(0)))
    assert "not the sum of the samples' shares" in run.notes[0]


def test_shares_of_an_embedding_that_cancel_exactly_are_credited_with_no_move():
    """They have been through a layer in bfloat16, so the sum of the shares is the gradient, and that is 0."""
    x, y = torch.randint(300, (40, 12)), torch.randint(3, (40,))
    model = nn.Sequential(nn.Embedding(300, 128), nn.Linear(128, 32), nn.GELU(), nn.Flatten(), nn.Linear(384, 3))
    model[1:].requires_grad_(False)
    batch, probes, optimizer = (x[:32], y[:32]), (x[32:], y[32:]), optim.Adam(model[0].parameters(), 1e-3)

    def in_bfloat16(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return cross_entropy(model, batch) / 32

    shares = reference.jacobian_in_place(model, in_bfloat16, batch).double()
    of_probes = reference.jacobian(model, cross_entropy, probes).double()
    with lpk.Tracker(model, optimizer, cross_entropy, probes, quadrature="left") as tracker:
        tracker.observe(batch, range(32))
        optimizer.zero_grad(), in_bfloat16(model, batch).sum().backward(), optimizer.step()
    gradient = model[0].weight.grad.flatten().double()
    assert ((gradient == 0) & shares.any(0)).any()
    expected = -(of_probes * (gradient != 0) * 1e-3 / (gradient.abs() + 1e-8)) @ shares.T
    assert reference.worst_entry(tracker.result().contributions, expected) < 1e-3
