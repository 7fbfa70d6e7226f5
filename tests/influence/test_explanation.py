import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import lpk
from lpk import influence
from tests.influence.blobs import blobs, train
from tests.models import mlp
from tests.training import Experiment, momentum


@pytest.fixture(scope="module")
def run():
    torch.manual_seed(0)
    return Experiment(
        optimizer=lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.01), sampler=range(9)
    ).tracked()


def assert_ranked_by(explanation, harm, scores):
    order = sorted(range(len(harm)), key=lambda sample: -harm[sample])
    assert explanation.against.keys.tolist() == [sample for sample in order if harm[sample] > 0]
    assert explanation.towards.keys.tolist() == [sample for sample in reversed(order) if harm[sample] < 0]
    for table in (explanation.against, explanation.towards):
        torch.testing.assert_close(table.scores, scores[table.keys])
    assert f"Ranked by {explanation.ranked_by}\n" in repr(explanation)


@pytest.mark.parametrize("probe", [1, None])
def test_samples_are_ranked_by_alignment_or_else_by_the_output_part(run, probe):
    def row(table):
        return table.mean(0) if probe is None else table[probe]

    explanation = influence.explain(run, probe)
    assert explanation.ranked_by == "the output part"
    assert_ranked_by(explanation, row(run.parts["output"]), row(run.parts["output"]))
    assert sum(explanation.causes.values()) == pytest.approx(float(row(run.final_loss - run.initial_loss)))
    assert "alignment=lpk.influence.alignment(" in explanation.next_steps[-1]
    assert explanation.causes["weight_decay"] == row(run.other["weight_decay"])

    cosines = torch.rand(3, 10, dtype=torch.float64) - 0.5
    explanation = influence.explain(run, probe, alignment=cosines.numpy())
    assert explanation.ranked_by == "alignment" and "the output part" in explanation.next_steps[-1]
    assert_ranked_by(explanation, -row(cosines) * (torch.arange(10) < 9), row(cosines))  # the last was not trained on
    torch.testing.assert_close(explanation.towards.contributions, row(run.contributions)[explanation.towards.keys])


def test_a_frozen_output_layer_leaves_normalized_contributions():
    model = mlp().double()
    model[2].requires_grad_(False)
    run = Experiment(model=model, optimizer=momentum, sampler=range(9)).tracked()
    explanation, scores = influence.explain(run, 2), (run.contributions[2] / run.self_influence.sqrt()).nan_to_num()
    assert explanation.ranked_by == "normalized contributions"
    assert_ranked_by(explanation, scores, scores)


def test_wrong_labels_that_agree_are_found_and_named():
    x, y = blobs(120)
    culprits = (y == 2).nonzero()[:10, 0]
    y[culprits] = 1
    run, _ = train((x, y), (x[-1:], y[-1:]), steps=30)
    explanation = influence.explain(run, 0, labels=np.array(["cat", "dog", "fox"])[y])
    assert sorted(explanation.against.keys[:10]) == culprits.tolist()
    assert "10 of the first 10 have the label dog" in explanation.next_steps[0]


def test_it_warns_of_what_makes_a_ranking_doubtful(run):
    def warnings(**changes):
        return " ".join(influence.explain(dataclasses.replace(run, **changes), 0).warnings)

    even = run.contributions.mean(1, keepdim=True).expand(3, 10)
    assert not warnings(contributions=even)
    swinging = warnings(contributions=even + torch.tensor([1, -1] * 5))
    assert "mostly cancel: their sizes add up to 10," in swinging and "verify:" not in swinging
    buffers = torch.tensor([3.0, 0, 0])
    moved = warnings(contributions=even, other=run.other | {"buffers": buffers}, final_loss=run.final_loss + buffers)
    assert moved.startswith("Buffers, such as BatchNorm's running statistics, dominate: +3,")
    assert warnings(contributions=even * 1.5).startswith("The run does not verify: the stored contributions")


def test_labels_and_names_stay_text(run):
    names = [f"<b>\x1b[2J\n{sample}" + "x" * 99 for sample in range(10)]
    explanation = influence.explain(run, torch.tensor(0), labels=torch.arange(10, 20)[:, None], names=names)
    first = explanation.against.keys[0]
    assert f"  {first + 10}     <b> [2J {first}xxx" in repr(explanation) and "\x1b" not in repr(explanation)
    assert "<b>" not in explanation._repr_html_() and max(map(len, repr(explanation).splitlines())) <= 100
    pytest.importorskip("pandas")
    frame = explanation.to_pandas()
    assert frame.iloc[0].tolist() == ["against", first, explanation.against.scores[0], first + 10, names[first]]
    assert frame[frame.direction == "towards"]["sample"].tolist() == explanation.towards.keys.tolist()


def test_a_flow_and_a_run_without_steps_are_explained():
    flow = lpk.gradient_flow(nn.Linear(4, 3).double(), lpk.losses.cross_entropy, blobs(6), times=[0, 1])
    assert influence.explain(flow, 5).towards.keys[0] == 5
    assert "Against its label: 0 samples" in repr(influence.explain(Experiment(loop=lambda _: None).tracked(), 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probe": 3}, "from 0 to 2"),
        ({"alignment": torch.ones(10)}, r"shape \(10,\), and the run has \(3, 10\)"),
        ({"alignment": influence.alignment}, "is a function"),
        ({"labels": [1, 2]}, "labels has 2 entries"),
        ({"names": "abcdefghij"}, "names is a str"),
    ],
)
def test_refusals(run, options, message):
    with pytest.raises(lpk.LPKError, match=message):
        influence.explain(run, **{"probe": 0} | options)
