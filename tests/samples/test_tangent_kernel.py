import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lpk
from tests import reference
from tests.models import CASES, Net, cross_entropy, floats, mlp


def assert_exact(model, loss_fn, a, b, **options):
    expected = reference.tangent_kernel(model, loss_fn, a, b)
    assert reference.relative_error(lpk.loss_tangent_kernel(model, loss_fn, a, b, **options), expected) < 1e-9


def squares(model, x):
    return model(x).sin().flatten(1).square().sum(1)


@pytest.mark.parametrize("name", CASES)
def test_matches_an_autograd_loop(name):
    case = CASES[name]
    assert_exact(case.model(), case.loss_fn, case.data(5), case.data(4))


@pytest.mark.parametrize("name", ["conv2d", "wide_conv", "tied", "gru", "gpt2"])
@pytest.mark.parametrize("budget", [1, 30_000])
def test_does_not_depend_on_the_memory_budget(name, budget):
    case = CASES[name]
    model, batch = case.model(), case.data(7)
    kernel = lpk.loss_tangent_kernel(model, case.loss_fn, batch, memory_budget=budget)
    assert reference.relative_error(kernel, reference.tangent_kernel(model, case.loss_fn, batch, batch)) < 1e-9
    assert torch.equal(kernel, kernel.T)


sizes = st.integers(1, 5)


@given(st.lists(sizes, min_size=1, max_size=3), st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_linear_layers_of_any_shape(leading, inputs, outputs, bias):
    x = torch.randn(*leading, inputs, dtype=torch.float64)
    assert_exact(nn.Linear(inputs, outputs, bias).double(), squares, x, x)


@given(st.data(), st.integers(1, 3), st.booleans(), sizes)
def test_convolutions_of_any_shape(data, axes, transposed, samples):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * axes))

    groups, inputs, outputs = (data.draw(st.integers(1, 3)) for _ in range(3))
    options = {"stride": per_axis(1, 2), "dilation": per_axis(1, 2), "padding": per_axis(0, 1), "groups": groups}
    if not transposed:
        options["padding_mode"] = data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    layer = kind(groups * inputs, groups * outputs, per_axis(1, 3), **options).double()
    x = torch.randn(samples, groups * inputs, *per_axis(5, 6), dtype=torch.float64)
    assert_exact(layer, squares, x, x)


@given(sizes, sizes, st.integers(2, 20), st.integers(2, 6))
def test_embeddings_and_norms_of_any_shape(samples, length, vocabulary, width):
    layers = nn.Embedding(vocabulary, width), nn.LayerNorm(width), nn.RMSNorm(width), nn.GroupNorm(1, length)
    x = torch.randint(vocabulary, (samples, length))
    assert_exact(nn.Sequential(*layers).double(), squares, x, x)


def test_a_loader_equals_its_samples_and_nothing_is_disturbed():
    model, batch = CASES["batch_norm"].model(), CASES["batch_norm"].data(9)
    buffers, state = reference.flat(model.buffers()), torch.get_rng_state()
    with torch.no_grad():
        kernel = lpk.loss_tangent_kernel(model, cross_entropy, DataLoader(TensorDataset(*batch), 2))
    assert reference.relative_error(kernel, reference.tangent_kernel(model, cross_entropy, batch, batch)) < 1e-9
    assert model.training and all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(buffers, reference.flat(model.buffers()))


def test_batches_may_be_sequence_first():
    model = Net(lambda m, x: m.net(x).mean(0), net=mlp()).double()
    x, y = floats(6, 4)(5)
    expected = reference.tangent_kernel(
        model, lambda m, b: cross_entropy(m, (b[0].transpose(0, 1), b[1])), *[(x, y)] * 2
    )
    kernel = lpk.loss_tangent_kernel(model, cross_entropy, (x.transpose(0, 1), y), memory_budget=20_000)
    assert reference.relative_error(kernel, expected) < 1e-9


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda m, b: cross_entropy(m, b).mean(), r'shape \(\) for a batch of 20.*reduction="none"'),
        (lambda m, b: m(b[0]).flatten(), r"shape \(60,\) for a batch of 20"),
        (lambda m, b: cross_entropy(m, b).tolist(), "returned a list"),
        (lambda m, b: cross_entropy(m, b).detach(), "does not depend"),
        (lambda m, b: cross_entropy(m, (b[0] - b[0].mean(0), b[1])), "beside other samples"),
    ],
)
def test_a_bad_loss_is_named(loss_fn, message):
    with pytest.raises(lpk.LPKError, match=message):
        lpk.loss_tangent_kernel(mlp().double(), loss_fn, floats(4)(20))


def test_a_kernel_beyond_memory_is_refused():
    with pytest.raises(lpk.LPKError, match=r"1000000 x 1000000 kernel would take 7\.3 TiB"):
        lpk.loss_tangent_kernel(nn.Linear(1, 1), squares, torch.randn(10**6, 1))


@given(st.data(), st.integers(1, 3), st.integers(1, 2))
def test_convolutions_of_many_channels_in_float32(data, axes, images):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * axes))

    groups = data.draw(st.integers(1, 2))
    layer = getattr(nn, f"Conv{axes}d")(
        8 * groups, 2 * groups, per_axis(1, 3), per_axis(1, 2), per_axis(0, 1), per_axis(1, 2), groups
    )
    model = Net(lambda m, x: m.layer(x.flatten(0, 1)).view(len(x), -1), layer=layer)
    x = torch.randn(data.draw(st.sampled_from([3, 40])), images, 8 * groups, *per_axis(9, 10))
    expected = reference.tangent_kernel(model, squares, x, x).double()
    assert reference.worst_entry(lpk.loss_tangent_kernel(model, squares, x), expected) < 1e-4
