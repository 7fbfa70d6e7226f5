"""Steps like the last one run on tapes and on a reused twin, and whatever changes meanwhile is noticed."""

import contextvars
import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import lpk
from lpk._tracking.checks import audit
from tests import reference
from tests.comparing import assert_same_ledger
from tests.models import Net, cross_entropy, floats
from tests.training import adam, sgd

CHANGE, STEPS = 9, 12
# A global, and a place that no search through Python's objects finds.
OUTSIDE, HIDDEN = {}, contextvars.ContextVar("factor")


@pytest.fixture(autouse=True)
def _no_audit_by_chance(monkeypatch):
    monkeypatch.setattr(audit, "SHARE_OF_STEPS", 0)
    OUTSIDE.update(factor=1.0), HIDDEN.set(1.0)


class Settings(dict):
    pass


def network():
    def forward(m, x):
        hidden = m.act(m.inner(x) * m.mask + m.frozen(x)) * m.settings["scale"][0] * m.temperature
        return m.out(hidden + m.shift) * float(m.array[0]) * m.config.head.own["scale"] * OUTSIDE["factor"]

    torch.manual_seed(0)
    parts = {"inner": nn.Linear(4, 5), "frozen": nn.Linear(4, 5).requires_grad_(False), "out": nn.Linear(5, 3)}
    model = Net(forward, **parts, act=nn.Tanh(), mask=torch.ones(5).double(), temperature=1.0, settings={"scale": [1]})
    model.array, model.config = np.ones(1), SimpleNamespace(head=SimpleNamespace(own=Settings(scale=1)))
    model.register_buffer("shift", torch.zeros(5))
    return model.double()


def scaled(model, batch):
    return cross_entropy(model, batch) * HIDDEN.get()


def train(change, loss_fn=cross_entropy, trained=None, afterwards=None, optimizer=sgd, steps=STEPS, **options):
    """A run in which `change(model)` comes before step CHANGE, and the model and the probes."""
    model = network()
    optimizer, data, probes = optimizer([p for p in model.parameters() if p.requires_grad]), floats(4)(8), floats(4)(3)
    with lpk.Tracker(model, optimizer, loss_fn, **{"probes": probes, "quadrature": "trapezoid"} | options) as tracker:
        for step in range(1, steps + 1):
            if step == CHANGE:
                change(model)
            ids = torch.randperm(8)[:4]
            tracker.observe(batch := [column[ids] for column in data], ids)
            optimizer.zero_grad()
            (trained or loss_fn)(model, batch).mean().backward()
            optimizer.step()
        if afterwards:
            afterwards(model)
    return tracker.result(), model, probes


def the_long_way(*args, **options):
    OUTSIDE.update(factor=1.0), HIDDEN.set(1.0)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("lpk._tapes.cache.Tapes.run", lambda self, key, function, inputs: function())
        patched.setattr("lpk._isolation.reusing.ReusedTwin.finish", lambda self: False)
        return train(*args, **options)[0]


CHANGES = {
    "nothing": lambda m: None,
    "a number": lambda m: setattr(m, "temperature", 2.0),
    "a list in a dict": lambda m: m.settings["scale"].__setitem__(0, 3),
    "an array": lambda m: m.array.fill(2),
    "a nested setting": lambda m: m.config.head.own.update(scale=2),
    "a global": lambda m: OUTSIDE.update(factor=2.0),
    "a module": lambda m: setattr(m, "act", nn.Softplus()),
    "a class": lambda m: setattr(m.act, "__class__", nn.Sigmoid),
    "a hook": lambda m: m.inner.register_forward_hook(lambda module, args, output: output * 2),
    "a forward": lambda m: setattr(m.act, "forward", torch.sin),
    "a plain tensor's values": lambda m: m.mask.data.mul_(0.5),
    "a plain tensor's memory": lambda m: setattr(m.mask, "data", m.mask * 0.5),
    "a buffer": lambda m: setattr(m, "shift", m.shift + 1),
    "a frozen weight": lambda m: setattr(m.frozen.weight, "data", m.frozen.weight * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_model_gives_what_the_long_way_gives(change):
    run, expected = train(CHANGES[change])[0], the_long_way(CHANGES[change])
    assert_same_ledger(run, expected)
    assert run.notes == expected.notes and torch.allclose(run.history.loss, expected.history.loss, 1e-12, 0)


@pytest.mark.parametrize("options", [{"quadrature": "adaptive", "rtol": 1e-8}, {"probe_groups": [0, 1, 0]}])
def test_some_of_the_probes_and_groups_of_them_too(options):
    run = train(CHANGES["nothing"], optimizer=adam, **options)[0]
    assert_same_ledger(run, the_long_way(CHANGES["nothing"], optimizer=adam, **options))


@pytest.mark.parametrize("audited", [False, True])
def test_a_hidden_change_of_the_probes_loss_is_found_at_an_audit_or_at_the_end(audited, monkeypatch):
    def change(model):
        HIDDEN.set(2.0)
        monkeypatch.setattr(audit, "SHARE_OF_STEPS", float(audited))

    def loss_fn(model, batch):
        return cross_entropy(model, batch) if model.training else scaled(model, batch)

    run, model, probes = train(change, loss_fn, afterwards=nn.Module.eval)
    assert torch.allclose(run.final_loss, scaled(model, probes), 1e-12, 0)
    assert f"step {CHANGE if audited else STEPS}, the probes' loss was another" in run.verify().cause
    assert len(run.notes) == 1 and not run.verify()


def test_a_hidden_change_of_loss_fn_that_the_loop_follows_is_found_at_once():
    run, expected = (way(lambda _: HIDDEN.set(2.0), scaled, probes=None) for way in (train, the_long_way))
    assert_same_ledger(run[0], expected)
    assert not run[0].notes


def test_one_that_the_loop_does_not_follow_is_noted_within_eight_batches():
    [note] = train(lambda _: HIDDEN.set(2.0), scaled, cross_entropy, probes=None, steps=CHANGE + 7)[0].notes
    assert "loss_fn had changed" in note


AFTERWARDS = {name: CHANGES[name] for name in ("a number", "a global", "a frozen weight", "a plain tensor's values")}
AFTERWARDS |= {"dismantled": lambda m: delattr(m, "act"), "cast": nn.Module.half}


@pytest.mark.parametrize("change", AFTERWARDS)
def test_a_change_after_the_last_step_is_not_taken_for_a_stale_tape(change):
    run = train(CHANGES["nothing"], afterwards=AFTERWARDS[change])[0]
    assert_same_ledger(run, the_long_way(CHANGES["nothing"]))
    assert len(run.notes) == 1 and "changed after the last tracked step" in run.notes[0] and not run.stopped


def test_going_back_to_the_state_before_the_first_step():
    model, batch = network(), floats(4)(4)
    optimizer, start = sgd(model.out.parameters()), copy.deepcopy(model.state_dict())
    with lpk.Tracker(model, optimizer, cross_entropy, batch) as tracker:
        state = tracker.state_dict()
        for _ in range(2):
            for _ in range(STEPS):
                tracker.observe(batch, range(4))
                optimizer.zero_grad()
                cross_entropy(model, batch).mean().backward()
                optimizer.step()
            model.load_state_dict(start), tracker.load_state_dict(state)
            assert not tracker.result().stopped and not len(tracker.result().history.time)


def test_a_pass_whose_operations_depend_on_the_weights_stays_right():
    def routed(m, x):
        is_first = (hidden := m.gate(x)).sum(1) > 0
        hidden = hidden.index_add(0, is_first.nonzero()[:, 0], m.first(x[is_first]))
        return hidden * 2 if m.gate.bias[0] > m.start else hidden

    model = Net(routed, gate=nn.Linear(4, 3), first=nn.Linear(4, 3)).double()
    model.start, data, probes = (
        model.gate.bias[0].item() + 0.4,
        (torch.randn(8, 4).double(), torch.zeros(8).long()),
        floats(4)(5),
    )
    optimizer, sides = sgd(model.parameters()), set()
    with lpk.Tracker(model, optimizer, cross_entropy, probes, quadrature="trapezoid") as tracker:
        losses = []
        for _ in range(16):
            tracker.observe(data, range(8))
            optimizer.zero_grad()
            cross_entropy(model, data).mean().backward()
            optimizer.step()
            with torch.no_grad():
                losses.append(cross_entropy(model, probes)), sides.add(bool(model.gate.bias[0] > model.start))
    assert len(sides) == 2 and reference.worst_entry(tracker.result().history.loss, torch.stack(losses)) < 1e-12


def test_a_steady_step_calls_neither_the_model_for_the_probes_nor_loss_fn(capsys):
    def printing(model, batch):
        print("called")
        return cross_entropy(model, batch)

    train(lambda _: capsys.readouterr(), printing, cross_entropy)
    assert capsys.readouterr().out == "called\n"  # for the final loss
