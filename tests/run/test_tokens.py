"""Contributions by position."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import lpk
from tests import reference
from tests.comparing import assert_same, mishaps
from tests.models import CASES, Net, bert, gpt2, next_token_loss, text_class_loss
from tests.texts import LENGTHS, collator, texts, tracked, train
from tests.training import Experiment, adam, sgd

LONGEST = max(LENGTHS)
NO_POSITION = LONGEST


class TokenAccount(reference.Account):
    """Each position of each sample has an account of its own, and so has what lies at no position.

    A layer whose output has three axes has positions along the second.
    """

    def __init__(self, model, optimizer, loss_fn, probes, padding_side):
        super().__init__(model, optimizer, loss_fn, probes, len(LENGTHS) * (LONGEST + 1), reference.TRAPEZOID)
        self.calls, self.padding_side = [], padding_side
        for module in model.modules():
            if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
                module.register_forward_hook(lambda *call: self.calls.append(call))

    def share(self, ids, losses, weight):
        self.own.append((0, self.shares[0].clone(), weight))
        for i, loss in zip(ids, losses, strict=True):
            for module, inputs, output in self.calls:
                [grad] = torch.autograd.grad(weight * loss, output, retain_graph=True)
                length = output.shape[1]
                for t in range(length) if output.ndim == 3 else [None]:
                    own = grad if t is None else grad * (torch.arange(length) == t)[:, None]
                    place = NO_POSITION if t is None else t + (LONGEST - length) * (self.padding_side == "left")
                    self.shares[i * (LONGEST + 1) + place] += self.through(module, inputs, own)
        self.calls.clear()

    def through(self, module, inputs, grad):
        """In this call alone: a tied parameter is also used further up."""
        parameters = [p for p in module.parameters(recurse=False) if p.requires_grad]
        grads = torch.autograd.grad(module.forward(*(x.detach() for x in inputs)), parameters, grad)
        found = dict(zip(parameters, grads, strict=True))
        return reference.flat(found.get(p, torch.zeros_like(p)) for p in reference.trainable(self.model))


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, init_lora_weights=False)
    return get_peft_model(model, config)


def gpt2_classifier():
    from transformers import GPT2ForSequenceClassification

    config = gpt2().config
    config.num_labels, config.pad_token_id = 3, 0
    return GPT2ForSequenceClassification(config)


@pytest.mark.parametrize(
    ("build", "loss_fn", "optimizer", "side"),
    [
        (gpt2, next_token_loss, sgd, "right"),
        (gpt2, next_token_loss, adam, "left"),
        (lambda: with_lora(gpt2()), next_token_loss, adam, "right"),
        (gpt2_classifier, text_class_loss, sgd, "right"),
        (bert, text_class_loss, adam, "right"),
    ],
    ids=["tied", "padded on the left", "LoRA", "labelled rows", "pooled"],
)
def test_each_position_gets_what_autograd_gives_it(build, loss_fn, optimizer, side):
    model, probes = build().double(), collator(side)(texts([4, 5]))
    loader = DataLoader(texts(LENGTHS), 3, shuffle=True, collate_fn=collator(side))
    run = tracked(model, optimizer, loss_fn, loader, probes)
    account = TokenAccount(model, optimizer := optimizer(reference.trainable(model)), loss_fn, probes, side)
    train(model, optimizer, loss_fn, loader, account)
    expected = account.contributions.view(2, len(LENGTHS), -1)
    assert reference.worst_entry(run.contributions, expected.sum(2)) < 1e-8
    for i, length in enumerate(LENGTHS):
        found, placed, unplaced = run.tokens(i), expected[:, i, :NO_POSITION], expected[:, i, NO_POSITION:]
        assert found.shape[1] >= length
        used = placed.any(0)
        padding = LONGEST - found.shape[1]
        found = F.pad(found, (padding, 0) if side == "left" else (0, padding))
        assert reference.worst_entry(found, placed + unplaced * used / used.sum()) < 1e-7
    assert bool(mishaps(run)) == (build is bert)
    assert (
        build is not bert
        or "bert.pooler.dense.bias, bert.pooler.dense.weight, classifier.bias and 1 more" in run.notes[0]
    )


@pytest.mark.parametrize("kind", ["position ids", "redrawn tokens", "noisy vectors"])
def test_left_padding_is_lined_up_although_the_data_differs_between_passes(kind):
    def batch(length):
        mask = (torch.arange(length) >= length - 3).long()[None]
        ids = F.pad(
            torch.randint(1, 11, (1, 3)) if kind == "redrawn tokens" else torch.tensor([[4, 9, 2]]), (length - 3, 0)
        )
        if kind == "noisy vectors":
            return {"x": (ids[..., None] + 1e-4 * torch.randn(1, length, 2)) * mask[..., None]}
        return {"x": ids} | (
            {"attention_mask": mask} if kind == "redrawn tokens" else {"places": torch.arange(length)[None]}
        )

    def loss_fn(model, batch):
        return (model(batch["x"])[..., 0].square() * batch["x"].view(1, batch["x"].shape[1], -1).any(2)).sum(1)

    model = nn.Linear(2, 1) if kind == "noisy vectors" else nn.Sequential(nn.Embedding(11, 2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with lpk.Tracker(model, optimizer, loss_fn, batch(3), tokens=True) as tracker:
        for each in map(batch, (4, 7, 3)):
            tracker.observe(each, [0])
            optimizer.zero_grad()
            loss_fn(model, each).sum().backward()
            optimizer.step()
    assert tracker.result().tokens(0)[0].bool().tolist() == [False] * 4 + [True] * 3


def test_sequences_packed_end_to_end_are_split_as_padded_ones_are():
    def padded(model, batch):
        ids, mask = batch["input_ids"], batch["attention_mask"]
        return (F.cross_entropy(model(ids).mT, (ids + 1) % 11, reduction="none") * mask).sum(1)

    def packed(model, batch):
        owners, _ = batch["attention_mask"].nonzero().T
        ids = batch["input_ids"][batch["attention_mask"] > 0]
        losses = F.cross_entropy(model(ids), (ids + 1) % 11, reduction="none")
        return losses.new_zeros(len(batch["id"])).index_add(0, owners, losses)

    model = nn.Sequential(nn.Embedding(11, 4), nn.LayerNorm(4), nn.Linear(4, 11)).double()
    loader, probes = DataLoader(texts(LENGTHS), 3, collate_fn=collator("right")), collator("right")(texts([4, 5]))
    a, b = (tracked(model, adam, loss_fn, loader, probes) for loss_fn in (packed, padded))
    for i, length in enumerate(LENGTHS):
        torch.testing.assert_close(a.tokens(i), b.tokens(i)[:, :length])


def test_layers_that_take_time_first_give_the_same_positions():
    models = [CASES[name].model() for name in ("encoder", "sequence_first")]
    models[1].load_state_dict(models[0].state_dict())
    data, probes = CASES["encoder"].data(6), CASES["encoder"].data(2)
    a, b = (Experiment(model=m.eval(), data=data, probes=probes, optimizer=adam).tracked(tokens=True) for m in models)
    assert a.tokens(0).shape == (2, 5) and a.notes == b.notes and "Shares of out.bias, out.weight have" in a.notes[0]
    torch.testing.assert_close(*([run.tokens(i) for i in range(6)] for run in (a, b)))


def test_a_table_of_positions_is_credited_at_its_positions():
    def sliced(m, x):
        return (x + m.table[:, 1:6]).tanh().mean(1)[:, :3]

    def looked_up(m, x):
        return (x + F.embedding(torch.arange(1, 6), m.table)).tanh().mean(1)[:, :3]

    table, data, probes = torch.randn(9, 4).double(), CASES["encoder"].data(1), CASES["encoder"].data(2)
    for model in (Net(sliced, table=table[None]), Net(looked_up, table=table)):
        data = tuple(column[:1].repeat_interleave(2, 0) for column in data)
        experiment = Experiment(loop=lambda loop: loop.step(*loop.loader), model=model, data=data, probes=probes)
        run = experiment.tracked(tokens=True, quadrature="left")
        a, b = (reference.jacobian(model, experiment.loss_fn, batch).view(-1, 9, 4) for batch in (probes, data))
        torch.testing.assert_close(run.tokens(1), -0.1 / 2 * (a * b[1]).sum(2)[:, 1:6])
        assert not run.notes


@pytest.mark.parametrize("case", sorted(CASES.keys() - {"gpt2", "bert"}))
def test_tokens_add_up_and_change_no_contribution_on_any_model(case):
    experiment = Experiment(case, lambda loop: [loop.step(batch) for batch in loop.loader], samples=7)
    run, whole = (experiment.tracked(tokens=tokens, quadrature="left") for tokens in (True, False))
    assert reference.worst_entry(run.contributions, whole.contributions) < 1e-9
    torch.testing.assert_close(torch.stack([run.tokens(i).sum(1) for i in range(7)], 1), run.contributions)


def test_tokens_survive_saving_resuming_replaying_and_a_small_budget(tmp_path):
    def loop(loop):
        for _ in range(2):
            loop.optimizer.zero_grad()
            for batch in loop.loader:  # they accumulate
                loop.weighted(batch).backward()
            loop.optimizer.step()
            if loop.tracker is not None and resumes:
                loop.tracker.load_state_dict(loop.tracker.state_dict())

    def all_tokens(run):
        return [run.tokens(i) for i in range(10)]

    experiment, resumes = Experiment("in_place", loop, lambda p: torch.optim.Adam(p, 0.01, (0.01, 0.9))), False
    run = experiment.tracked(tokens=True)
    run.save(tmp_path / "run")
    assert_same(lpk.load(tmp_path / "run"), run)
    experiment.tracked(probes=None, tokens=True, record=tmp_path)
    replay = [tmp_path, CASES["in_place"].model(), experiment.loss_fn, experiment.probes]
    torch.testing.assert_close(all_tokens(lpk.replay(*replay)), all_tokens(run))
    without = lpk.replay(*replay, tokens=False)
    torch.testing.assert_close(without.contributions, run.contributions)
    with pytest.raises(lpk.LPKError, match="tokens=True"):
        without.tokens(0)
    resumes = True
    run, small = (experiment.tracked(tokens=True, quadrature="trapezoid", memory_budget=b) for b in (None, 8000))
    resumes = False
    torch.testing.assert_close(all_tokens(small), all_tokens(run))
    torch.testing.assert_close(all_tokens(experiment.tracked(tokens=True, quadrature="trapezoid")), all_tokens(run))


def test_a_sample_that_was_never_seen_has_one_empty_position():
    run = Experiment("in_place", sampler=[0, 1, 2]).tracked(tokens=True)
    assert run.tokens(torch.tensor(2)).shape == (3, 5) and torch.equal(run.tokens(-1), torch.zeros(3, 1).double())
    with pytest.raises(lpk.LPKError, match="sample=10 .* from 0 to 9"):
        run.tokens(10)


@pytest.mark.parametrize("long", ["probes", "samples"])
def test_tokens_that_would_not_fit_are_refused_before_training(long, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda _: 1000)
    model = Net(lambda m, x: m.embed(x).mean(1), embed=nn.Embedding(11, 3)).double()
    data, probes = (
        (torch.randint(11, (n, 5000 if long == name else 2)), torch.zeros(n).long())
        for name, n in (("samples", 10), ("probes", 3))
    )
    experiment = Experiment(model=model, data=data, probes=probes)
    with pytest.raises(lpk.LPKError, match="10 samples of 5000 tokens to 3 probes would take 3.1 MiB.*fewer probes"):
        experiment.tracked(tokens=True)
    assert torch.equal(experiment.last.model.embed.weight, model.embed.weight)


def test_what_cannot_be_split_by_token_is_refused(tmp_path):
    with pytest.raises(lpk.LPKError, match="without probes"):
        Experiment().tracked(probes=None, tokens=True)
    with pytest.raises(lpk.LPKError, match="encoder-decoder"):
        Experiment(model=nn.Transformer(4, 2, 1, 1, 4, batch_first=True)).tracked(tokens=True)
    (experiment := Experiment()).tracked(record=tmp_path)
    with pytest.raises(lpk.LPKError, match="recorded without tokens=True"):
        lpk.replay(tmp_path, experiment.model, experiment.loss_fn, experiment.probes, tokens=True)
