import dataclasses
import math

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lpk
from lpk import LPKError, plot
from tests.models import gpt2, next_token_loss
from tests.texts import collator, texts, tracked
from tests.training import Experiment, sgd

NOT_MATH = r"$\nope{$"  # matplotlib raises on drawing this, if it takes it for mathtext


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0].flatten(1)), batch[1], reduction="none")


@pytest.fixture(scope="module")
def data():
    torch.manual_seed(0)
    return torch.rand(12, 2, 4), torch.arange(12) % 3


def track(data, probes, steps=4):
    model = nn.Linear(8, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, weight_decay=0.1)
    with lpk.Tracker(model, optimizer, loss_fn, probes, quadrature="left", num_samples=12) as tracker:
        for _ in range(steps):
            tracker.observe(data, range(12))
            optimizer.zero_grad()
            loss_fn(model, data).mean().backward()
            optimizer.step()
    return tracker.result()


@pytest.fixture(scope="module")
def run(data):
    """By the left rule, so that measured and predicted losses differ."""
    return track(data, (data[0][:4], data[1][:4]))


@pytest.fixture
def ax():
    return Figure().subplots()


def curves(ax):
    return {line.get_label(): np.asarray(line.get_ydata()) for line in ax.lines}


def test_equivalence_draws_both_losses_from_the_start(run, ax):
    assert plot.equivalence(run, count=1, ax=ax) is ax
    probe = (run.final_loss - run.initial_loss).argsort()[2]
    for name, losses in (("measured", run.history.loss), ("predicted", run.history.predicted_loss)):
        assert curves(ax)[name].tolist() == [run.initial_loss[probe], *losses[:, probe]]
    assert np.asarray(ax.lines[0].get_xdata()).tolist() == [0, 0.5, 1, 1.5, 2]


def test_a_flow_is_drawn_at_its_times_on_a_new_figure(data):
    ax = plot.equivalence(lpk.gradient_flow(nn.Linear(8, 3), loss_fn, data, times=[0, 1, 3]), count=100)
    plt.close(ax.figure)
    assert len(ax.lines) == 2 * 12
    assert np.asarray(ax.lines[0].get_xdata()).tolist() == [0, 1, 3]


def test_residual_ends_at_the_relative_error(run, ax):
    change, residual = curves(plot.residual(run, ax=ax)).values()
    assert residual[-1] / change[-1] == pytest.approx(run.verify().relative_error, rel=1e-4)


@pytest.mark.parametrize("probe", [None, 1])
def test_ledger_bars_add_up_to_the_measured_change(run, ax, probe):
    plot.ledger(run, probe, ax=ax)
    bars = {label.get_text(): bar.get_width() for label, bar in zip(ax.get_yticklabels(), ax.patches, strict=True)}
    change = run.final_loss - run.initial_loss
    expected = float(change.mean() if probe is None else change[probe])
    assert bars.pop("measured change") == expected
    assert sum(bars.values()) == pytest.approx(expected, rel=1e-4)
    assert bars["helpful samples"] < 0 < bars["harmful samples"] and bars["weight_decay"]


@pytest.mark.parametrize("gap", [0.25, [0.0, 0.125, 0.125, 0.25]])
def test_bound_ends_at_the_runs_bound_and_needs_no_probes(data, ax, gap):
    run = track(data, None)
    drawn = curves(plot.bound(run, gap, delta=0.1, ax=ax))
    assert drawn["bound at δ = 0.1"][-1] == pytest.approx(run.bound(0.1).value)
    assert drawn["measured gap"][-1] == 0.25 and "vacuous above 1" in drawn


def test_kernel_is_ordered_by_class_and_labels_stay_text(run, ax):
    plot.kernel(run, ["b", NOT_MATH, "b", NOT_MATH], ax=ax).figure.draw_without_rendering()
    k, order = run.kernel, [1, 3, 0, 2]
    expected = [[float(k[i, j]) / math.sqrt(k[i, i] * k[j, j]) for j in order] for i in order]
    np.testing.assert_allclose(ax.images[0].get_array(), expected)
    assert [label.get_text() for label in ax.get_xticklabels()] == [NOT_MATH, "b"]
    assert ax.get_xticks().tolist() == [0.5, 2.5]


@pytest.mark.parametrize("form", [np.asarray, TensorDataset, lambda x: x[:, None], lambda x: x[..., None] * 255])
def test_samples_shows_the_right_images(run, data, ax, form):
    x = data[0]
    plot.samples(run, 1, x[1], form(x), labels=[NOT_MATH] * 12, count=1, ax=ax).figure.draw_without_rendering()
    shown = [1, int(run.contributions[1].argmin()), int(run.contributions[1].argmax())]
    for image, sample in zip(ax.images, shown, strict=True):
        expected = (x[sample] - x[sample].min()) / (x[sample].max() - x[sample].min())
        np.testing.assert_allclose(image.get_array(), expected, atol=1e-6)
    assert ax.texts[2].get_text() == f"#{shown[2]}: {NOT_MATH}\n{run.contributions[1].max():+.3g}"


def test_samples_follows_an_alignment(run, data, ax):
    plot.samples(run, 1, data[0][1], data[0], count=2, alignment=torch.linspace(-1, 1, 12).expand(4, 12), ax=ax)
    assert [text.get_text().split()[0] for text in ax.texts[1:5]] == ["#11", "#10", "#0", "#1"]
    assert ax.get_title() == "Ranked by alignment"


@pytest.mark.parametrize("side", ["left", "right"])
def test_tokens_colours_each_word_by_its_position(side, ax):
    def loss_fn(model, batch):
        return (model(batch["input_ids"])[..., 0].square() * batch["attention_mask"]).sum(1)

    loader = DataLoader(samples := texts([3, 6]), 2, collate_fn=collator(side))
    run = tracked(nn.Sequential(nn.Embedding(11, 2), nn.Linear(2, 1)), sgd, loss_fn, loader, next(iter(loader)))
    plot.tokens(run, 1, 0, [NOT_MATH, "a\nb", "x" * 99], ax=ax).figure.draw_without_rendering()
    assert [text.get_text() for text in ax.texts] == [NOT_MATH, "a↵b", "x" * 80]
    assert [text.get_position()[1] for text in ax.texts] == [0.5, 0.5, 1.5]
    values = run.tokens(0)[1, slice(3, 6) if side == "left" else slice(3)]
    colors = plt.get_cmap("RdBu_r")((values / values.abs().max() / 2 + 0.5).numpy())
    np.testing.assert_allclose([box.get_facecolor()[0] for box in ax.collections], colors)
    ax.clear()
    assert "<padding>" in [
        text.get_text() for text in plot.tokens(run, None, 1, samples[1]["input_ids"][:4], ax=ax).texts
    ]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pads", [0, 1, 3])
def test_words_meet_their_positions_in_a_causal_model_however_they_are_padded(side, pads, ax):
    loader = DataLoader(texts([3, 4]), 2, collate_fn=collator(side))
    run = tracked(gpt2(), sgd, next_token_loss, loader, next(iter(loader)))
    words = ["pad"] * pads + list("abc") if side == "left" else list("abc") + ["pad"] * pads
    plot.tokens(run, 0, 0, words, ax=ax)
    drawn = {text.get_text(): box.get_facecolor()[0] for text, box in zip(ax.texts, ax.collections, strict=True)}
    values = run.tokens(0)[0]
    colors = plt.get_cmap("RdBu_r")((values / values.abs().max() / 2 + 0.5).numpy())
    np.testing.assert_allclose([drawn[word] for word in "abc"], colors[1:] if side == "left" else colors[:3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, data: plot.equivalence(track(data, None)), "no probes"),
        (lambda run, data: plot.bound(track(data, None, steps=0)), "no steps"),
        (lambda run, data: plot.bound(run, [1, 2]), "4 rows"),
        (lambda run, data: plot.kernel(dataclasses.replace(run, kernel=None)), "no kernel"),
        (lambda run, data: plot.kernel(run, data[1]), "each of the 4 probes"),
        (lambda run, data: plot.samples(run, 0, data[0][0], data[0][:5]), "each of the 12 training samples"),
        (lambda run, data: plot.samples(run, 0, data[0][0], data[0].flatten(1)), "Reshape"),
    ],
)
def test_refusals_leave_no_figure_open(run, data, call, message):
    before = plt.get_fignums()
    with pytest.raises(LPKError, match=message):
        call(run, data)
    assert plt.get_fignums() == before


@pytest.mark.parametrize("draw", [lpk.plot.equivalence, lpk.plot.residual, lpk.plot.bound])
def test_two_runs_on_one_axes(draw):
    first, second = (Experiment().tracked() for _ in range(2))
    ax = draw(first, label="SGD", lw=3)
    count = len(ax.lines)
    draw(second, ax=ax, label="Adam")
    own = [
        {line.get_color() for line in lines if hasattr(line, "lpk_run")}
        for lines in (ax.lines[:count], ax.lines[count:])
    ]
    assert len(own[0]) == len(own[1]) == 1 and own[0] != own[1] and ax.lines[0].get_linewidth() == 3
    texts = [text.get_text() for text in ax.get_legend().get_texts()]
    assert len(texts) == len(set(texts)) and {"SGD", "Adam"} <= {text.partition(":")[0] for text in texts}
    ax = draw(second, ax=draw(first))
    assert {"run 1", "run 2"} <= {text.get_text().partition(":")[0] for text in ax.get_legend().get_texts()}
    assert len({(line.lpk_run, line.get_color()) for line in ax.lines if hasattr(line, "lpk_run")}) == 2


def test_gaps_are_drawn_with_their_intervals():
    run, gap = Experiment().tracked(), lpk.bounds.Gap(0.2, 0.1, 0.4, 0.01)
    for given, times in ((gap, [float(run.history.time[-1])]), ({0.1: gap, 0.3: gap}, [0.1, 0.3])):
        [bars] = lpk.plot.bound(run, given).collections
        assert np.allclose(bars.get_segments(), [[[time, 0.1], [time, 0.4]] for time in times])
    with pytest.raises(LPKError, match="has the time 100"):
        lpk.plot.bound(run, {100: gap})
