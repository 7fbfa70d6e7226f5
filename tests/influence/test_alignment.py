import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, default_collate

import lpk
from lpk.influence import alignment
from tests import reference
from tests.models import CASES, cross_entropy, floats, gpt2, mlp, next_token_loss
from tests.texts import LENGTHS, collator, texts
from tests.training import Experiment, Stream, everything


def cosines(model, loss_fn, probes, train):
    a, b = (reference.jacobian(copy.deepcopy(model).eval(), loss_fn, batch) for batch in (probes, train))
    return F.normalize(a, dim=1, eps=1e-300) @ F.normalize(b, dim=1, eps=1e-300).T


@pytest.mark.parametrize("name", ["mlp", "conv2d", "batch_norm", "dropout", "tied", "lora", "gru", "experts", "bert"])
def test_each_cosine_is_autograds(name):
    case = CASES[name]
    model, probes, train = case.model(), case.data(3), case.data(7)
    expected = cosines(model, case.loss_fn, probes, train)
    for budget in (None, 20_000):
        assert (
            reference.worst_entry(alignment(model, case.loss_fn, probes, train, memory_budget=budget), expected) < 1e-9
        )


def sorting(samples):
    return default_collate(sorted(samples, key=lambda sample: sample[0][0]))


@pytest.mark.parametrize(
    "form",
    [
        lambda data: data,
        list,
        Stream,
        lambda data: DataLoader(Stream(data), 7),
        lambda data: DataLoader(data, 7, shuffle=True, drop_last=True),
        lambda data: DataLoader(data, 7, sampler=SubsetRandomSampler([3, 1])),
        lambda data: DataLoader(data, 50, collate_fn=sorting),
        lambda data: DataLoader(data, 50, shuffle=True, num_workers=1),
    ],
)
def test_columns_are_in_the_order_of_the_dataset_and_nothing_is_changed(form):
    model, probes, train = mlp().double(), floats(4)(3), floats(4)(150)
    before = [tensor.clone() for tensor in everything(model)[:-1]]
    found = alignment(model, cross_entropy, probes, form(TensorDataset(*train)))
    torch.testing.assert_close(everything(model)[:-1], before, rtol=0, atol=0)
    assert reference.worst_entry(found, cosines(model, cross_entropy, probes, train)) < 1e-9 and model.training


def test_probes_are_collated_as_the_training_set_is():
    model, collate, probes, train = gpt2().double(), collator("right"), texts([3, 5]), texts(LENGTHS)
    found = alignment(model, next_token_loss, probes, DataLoader(train, 3, shuffle=True, collate_fn=collate))
    assert reference.worst_entry(found, cosines(model, next_token_loss, collate(probes), collate(train))) < 1e-9


def test_the_training_set_is_read_as_it_is_needed():
    def samples():
        for number, sample in enumerate(zip(*floats(4)(400), strict=True)):
            read.append(number)
            yield sample

    def loss_fn(model, batch):
        seen.add(len(read))
        return cross_entropy(model, batch)

    read, seen = [], set()
    alignment(mlp().double(), loss_fn, floats(4)(2), DataLoader(Stream(samples()), 100))
    assert seen == {0, 100, 200, 300, 400} and len(read) == 400


def test_a_step_on_an_aligned_sample_lowers_the_probes_loss():
    experiment = Experiment(loop=lambda loop: loop.step(*loop.loader), samples=4)
    found = alignment(experiment.model, experiment.loss_fn, experiment.probes, experiment.dataset)
    assert torch.equal(found.sign(), -experiment.tracked(quadrature="left").contributions.sign())


def test_a_gradient_that_vanishes_gives_zero():
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[1.0], [-1.0]])
    train = torch.tensor([[0.0], [1.0], [25.0], [80.0]]), torch.zeros(4).long()
    assert (
        alignment(model, cross_entropy, train, train).round(decimals=5).tolist()
        == torch.eye(4)[1].outer(torch.eye(4)[1]).tolist()
    )


def test_an_open_tracker_takes_no_notice():
    def loop(loop):
        for batch in loop.loader:
            loop.step(batch)
            alignment(loop.model, loop.loss_fn, batch, loop.loader)

    Experiment(loop=loop, samples=6).check()


def test_refusals():
    model, probes, (x, y) = mlp().double(), floats(4)(2), floats(4)(200)
    x[150] = torch.nan
    for train, message in [
        ((x, y), "training sample 150 is NaN"),
        (DataLoader(TensorDataset(x[:0], y[:0])), "train is empty"),
        (DataLoader(TensorDataset(x[:8], y[:8]), 4, collate_fn=lambda s: default_collate(s * 2)), "which is which"),
        ((x[:, :3], y), "loss_fn failed on train"),
        ("train", "train is a str"),
    ]:
        with pytest.raises(lpk.LPKError, match=message):
            alignment(model, cross_entropy, probes, train)


def never(graph, inputs):
    raise AssertionError("lpk's passes must compile nothing")


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("how", ["wrapped", "in place", "a part"])
def test_a_compiled_model_is_run_uncompiled(how):
    case = CASES["mlp"]
    model, probes, train = case.model(), case.data(3), case.data(7)
    expected, kernel = (slow(model, cross_entropy, probes, train) for slow in (cosines, reference.tangent_kernel))
    outputs = lpk.ntk.empirical(model, probes[0])
    if how == "wrapped":
        model = torch.compile(model, backend=never)
    elif how == "in place":
        model.compile(backend=never)
    else:
        model[0] = torch.compile(model[0], backend=never)
    assert reference.worst_entry(alignment(model, cross_entropy, probes, train), expected) < 1e-9
    assert reference.worst_entry(lpk.loss_tangent_kernel(model, cross_entropy, probes, train), kernel) < 1e-9
    assert reference.worst_entry(lpk.ntk.empirical(model, probes[0]), outputs) < 1e-9
    with pytest.raises(lpk.LPKError, match="torch.compile"):
        lpk.Tracker(model, torch.optim.SGD(model.parameters()), cross_entropy)


def test_a_sharded_model_is_refused_with_a_remedy_that_works():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    case = CASES["mlp"]
    model, whole, data = case.model(), case.model(), case.data(3)
    expected = cosines(model, cross_entropy, data, data)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        for function in (alignment, lpk.loss_tangent_kernel):
            with pytest.raises(lpk.LPKError, match="FSDP splits.*get_model_state_dict"):
                function(model, cross_entropy, data, data)
        whole.load_state_dict(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))
    finally:
        torch.distributed.destroy_process_group()
    assert reference.worst_entry(alignment(whole, cross_entropy, data, data), expected) < 1e-9
