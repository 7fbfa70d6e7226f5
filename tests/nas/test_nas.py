import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lpk import LPKError, bounds, nas
from lpk.losses import cross_entropy

SGD = partial(torch.optim.SGD, lr=0.1)


def loss_fn(model, batch):
    return (model(batch[0])[:, 0] - batch[1]).square()


def network(width, gain=1.0):
    model = nn.Sequential(nn.Linear(3, width), nn.Dropout(0.1), nn.Linear(width, 1))
    model[0].weight.data *= gain
    return model


CANDIDATES = {str(width): partial(network, width) for width in (8, 2, 4)}


@pytest.fixture
def data():
    return TensorDataset(torch.randn(12, 3), torch.randn(12))


def search(data, candidates=CANDIDATES, **options):
    return nas.search(candidates, loss_fn, DataLoader(data, 4, shuffle=True), **{"optimizer": SGD, **options})


def test_gene_matches_a_loop_over_samples(data):
    model, loader = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)), DataLoader(data, 5)
    twin, length = copy.deepcopy(model), 0.0
    for batch in [*loader, *loader]:
        grads = [torch.autograd.grad(loss, twin.parameters(), retain_graph=True) for loss in loss_fn(twin, batch)]
        rows = torch.stack([nn.utils.parameters_to_vector(grad) for grad in grads])
        step = -0.1 * rows.mean(0)
        length += float(step.norm() * rows.square().sum(1).mean().sqrt())
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(twin.parameters()) + step, twin.parameters())

    score = nas.gene(model, loss_fn, loader, optimizer=SGD, epochs=2)
    assert score.gene == pytest.approx(loss_fn(twin, data.tensors).mean().item() + 2 * length / math.sqrt(12), rel=1e-5)
    assert score.parameters == 26
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("own_generator", [False, True])
def test_scores_depend_on_the_seed_alone(data, own_generator):
    generator = torch.Generator() if own_generator else torch.default_generator
    loader, state = DataLoader(data, 4, True, generator=generator if own_generator else None), generator.get_state()
    options = {"loss_fn": loss_fn, "loader": loader, "optimizer": SGD, "epochs": 2}
    ranking = nas.search(CANDIDATES, **options)
    assert torch.equal(generator.get_state(), state)
    assert ranking.best == min(CANDIDATES, key=lambda name: ranking.scores[name].gene)
    generator.manual_seed(5)
    assert nas.search({"4": CANDIDATES["4"]}, **options).scores["4"] == ranking.scores["4"]
    assert nas.search({"4": CANDIDATES["4"]}, **options, seed=1).scores["4"] != ranking.scores["4"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gain", [1e3, 1e30])
def test_a_diverged_candidate_comes_last(data, gain, tmp_path):
    wild, path = {"wild": partial(network, 4, gain)}, tmp_path / "search"
    ranking = search(data, wild | {"tame": CANDIDATES["4"]}, checkpoint=path)
    assert list(ranking.scores) == ["tame", "wild"] and ranking.scores["wild"].gene == math.inf
    assert ranking.scores["tame"].diverged is None and "wild  (diverged" in repr(ranking)
    with pytest.raises(LPKError, match="Every candidate diverged"):
        _ = search(data, wild, checkpoint=path).best


def test_the_chords_complexity_is_an_option(data):
    loader, model = DataLoader(data, 4, shuffle=True), network(4)
    twin, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    score, usual = (
        nas.gene(model, loss_fn, loader, optimizer=SGD, complexity="chord"),
        nas.gene(twin, loss_fn, loader, optimizer=SGD),
    )
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert score.complexity == bounds.chord(model, start, loss_fn, loader).complexity < usual.complexity
    assert (score.loss, score.baseline) == (usual.loss, usual.baseline)


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return self.factor * x


def classifier(before=1.0, after=1.0):
    return nn.Sequential(nn.Linear(3, 32), Scaled(before), nn.Tanh(), nn.Linear(32, 2), Scaled(after))


@pytest.mark.parametrize("complexity", ["path", "chord"])
@pytest.mark.parametrize(
    ("threshold", "shuffle"), [(0.0, True), (0.8, True), (0.0, False)], ids=["even", "skewed", "sorted"]
)
def test_a_candidate_that_has_not_learned_never_comes_first(complexity, threshold, shuffle):
    x = torch.randn(48, 3)
    x = 3 * x[x[:, 0].argsort()]
    loader = DataLoader(TensorDataset(x, (x[:, 0] + 2 * torch.randn(48) > 4 * threshold).long()), 8, shuffle)
    idle = {
        "cut off": partial(classifier, 0),
        "nearly": partial(classifier, 1e-3),
        "slow": partial(classifier, 1, 1e-2),
    }
    options = {"optimizer": SGD, "epochs": 4, "complexity": complexity}
    ranking = nas.search(idle | {"learner": classifier}, cross_entropy, loader, **options)
    assert ranking.best == "learner" and repr(ranking).count("has not learned") == 3
    assert complexity == "chord" or min(ranking.scores, key=lambda name: ranking.scores[name].gene) in idle
    with pytest.raises(LPKError, match="No candidate has learned"):
        _ = nas.search({"cut off": idle["cut off"]}, cross_entropy, loader, **options).best


class ReturnsLosses(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.net = classifier(before)

    def forward(self, batch):
        return cross_entropy(self.net, batch)


@pytest.mark.parametrize("losses", [lambda model, batch: model(batch), lambda model, batch: model.forward(batch)])
def test_learning_a_bias_alone_does_not_count_however_the_model_is_called(losses):
    x = torch.randn(48, 3)
    candidates = {"cut off": partial(ReturnsLosses, 0), "learner": partial(ReturnsLosses, 3)}
    ranking = nas.search(candidates, losses, DataLoader(TensorDataset(x, (x[:, 0] > 0.8).long()), 8), optimizer=SGD)
    cut_off = ranking.scores["cut off"]
    assert ranking.best == "learner" and cut_off.baseline == pytest.approx(cut_off.loss, rel=1e-5)


def test_a_candidate_that_had_learned_already_counts():
    def pretrained():
        model = nn.Linear(3, 1)
        model.weight.data, model.bias.data = torch.tensor([[1.0, 0, 0]]), torch.zeros(1)
        return model

    x = torch.randn(12, 3)
    assert search(TensorDataset(x, x[:, 0]), CANDIDATES | {"pretrained": pretrained}).best == "pretrained"


def test_where_no_layer_is_called_the_baseline_is_the_first_loss(data):
    def losses(model, batch):
        return loss_fn(model.forward, batch)

    first = losses(model := nn.Linear(3, 1), data.tensors).mean().item()
    assert nas.gene(model, losses, DataLoader(data, 4), optimizer=SGD).baseline == pytest.approx(first)


def test_an_interrupted_search_resumes(data, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    path = tmp_path / "search"
    with pytest.raises(KeyboardInterrupt):
        search(data, CANDIDATES | {"2": interrupt}, checkpoint=path)
    assert search(data, CANDIDATES | {"8": lambda: pytest.fail("trained twice")}, checkpoint=path) == search(data)

    for options in ({"epochs": 2}, {"seed": 1}, {"complexity": "chord"}, {"optimizer": partial(SGD, lr=0.2)}):
        with pytest.raises(LPKError, match=f"with other .*{next(iter(options))}"):
            search(data, checkpoint=path, **options)
    with pytest.raises(LPKError, match="other data"):
        search(TensorDataset(data.tensors[0], -data.tensors[1]), checkpoint=path)
    path.write_text("notes")
    with pytest.raises(LPKError, match="not an lpk search"):
        search(data, checkpoint=path)
    assert path.read_text() == "notes"


def test_refusals(data, tmp_path):
    split = DataLoader(data, sampler=DistributedSampler(data, 2, 0))
    for call, message in [
        (lambda: search(data, {}), "non-empty dict"),
        (lambda: search(data, {"built": network(2)}), "function that builds"),
        (lambda: search(data, {"empty": nn.Identity}), "Candidate 'empty' .* no parameter"),
        (lambda: search(data, optimizer=SGD(network(2).parameters())), "makes one from parameters"),
        (lambda: search(data, epochs=0), "epochs"),
        (lambda: search(data, complexity="rkhs"), "complexity"),
        (lambda: search(data, checkpoint=tmp_path / "missing" / "search"), "Could not write"),
        (lambda: nas.gene(network(2), loss_fn, data, optimizer=SGD), "must be a DataLoader"),
        (lambda: nas.gene(network(2), loss_fn, split, optimizer=SGD), "DistributedSampler"),
        (lambda: nas.gene(network(2), lambda *a: loss_fn(*a).mean(), DataLoader(data, 4), optimizer=SGD), "reduction"),
    ]:
        with pytest.raises(LPKError, match=message):
            call()
