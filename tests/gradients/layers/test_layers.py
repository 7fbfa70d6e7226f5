"""Recurrent layers, bags, scaled weights and fused experts in all their forms: right, and on the fast path."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, rnn

import lpk
from tests import reference
from tests.models import Net, cross_entropy, floats, head, tokens
from tests.training import Experiment, assert_matches, momentum, plain_loop, sgd


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01, eps=1e-4)


def check(model, data, optimizer=sgd, general=(), tolerance=1e-9, **options):
    experiment = Experiment(
        loop=lambda loop: plain_loop(loop, 1), optimizer=optimizer, model=model, data=data(9), probes=data(3)
    )
    run = experiment.tracked(quadrature="trapezoid", **options)
    assert_matches(run, experiment.reference(), tolerance)
    paths = experiment.last.tracker.parameter_paths()
    assert {name for name, path in paths.items() if path == "general"} == set(general)
    assert not run.notes
    return run


@settings(max_examples=16)
@given(
    st.sampled_from(["LSTM", "GRU", "tanh", "relu"]), st.integers(1, 3), st.lists(st.booleans(), min_size=6, max_size=6)
)
def test_recurrent_layers_of_any_kind(kind, layers, flags):
    bias, bidirectional, batch_first, packed, projected, learned_state = flags
    options = {"bias": bias, "bidirectional": bidirectional, "batch_first": batch_first, "dropout": 0.3 * (layers > 1)}
    options |= {"proj_size": 3 * projected} if kind == "LSTM" else {} if kind == "GRU" else {"nonlinearity": kind}
    layer, directions = getattr(nn, kind, nn.RNN)(4, 5, layers, **options), 1 + bidirectional
    width = layer.proj_size or 5

    def forward(m, x):
        state = m.state.expand(-1, len(x), -1).contiguous() if learned_state and kind != "LSTM" else None
        inputs = m.first(x if batch_first else x.transpose(0, 1))
        if packed:
            inputs = rnn.pack_padded_sequence(inputs, 1 + (x[:, 1:, 0] > 0).sum(1), batch_first, enforce_sorted=False)
        output, last = m.rnn(inputs, state)
        output = rnn.pad_packed_sequence(output, batch_first)[0] if packed else output
        memory = last[1].sum(0)[:, :3] if kind == "LSTM" else last[0, :, :3]
        return m.out(output.sum(1 if batch_first else 0)) + memory

    parts = {"first": nn.Linear(4, 4), "out": nn.Linear(directions * width, 3)}
    check(Net(forward, rnn=layer, state=torch.randn(layers * directions, 1, 5), **parts).double(), floats(4, 4))


@pytest.mark.parametrize("optimizer", [sgd, adam])
def test_the_fused_lstm_of_float32_needs_no_second_pass(optimizer, monkeypatch):
    def data(count):
        return torch.randint(11, (count, 6)), torch.randint(3, (count,))

    parts = {"embed": nn.Embedding(11, 4), "rnn": nn.LSTM(4, 20, 2, batch_first=True, dropout=0.3, bidirectional=True)}
    model = Net(lambda m, x: m.out(m.rnn(m.embed(x))[0][:, -1]), out=nn.Linear(40, 3), **parts)
    monkeypatch.delattr("lpk._tracking.capture.second_pass.SecondPass.label")
    check(model, data, optimizer, tolerance=1e-4)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cells(kind):
    def forward(m, x):
        state = None
        for inputs in x.unbind(1):
            state = m.cell(inputs, state)
        return m.out(state[0] + state[1] if kind is nn.LSTMCell else state)

    check(Net(forward, cell=kind(4, 5), out=nn.Linear(5, 3)).double(), floats(3, 4))


def test_a_sample_may_have_several_sequences():
    def forward(m, x):
        return m.out(m.rnn(x.flatten(0, 1))[1][0].view(len(x), -1))

    check(Net(forward, rnn=nn.GRU(4, 5, batch_first=True), out=nn.Linear(10, 3)).double(), floats(2, 3, 4))


def test_dropout_that_cannot_be_drawn_again_takes_the_live_graph(monkeypatch):
    monkeypatch.setattr(
        torch.backends.cudnn, "is_acceptable", lambda tensor: tensor.grad_fn is None and tensor.ndim == 3
    )
    layer = nn.GRU(4, 5, 2, batch_first=True, dropout=0.3)
    model = Net(lambda m, x: m.out(m.rnn(x)[0].mean(1)), rnn=layer, out=nn.Linear(5, 3)).double()
    check(model, floats(3, 4), general=[f"rnn.{name}" for name, _ in layer.named_parameters()])


BAGS = [  # every pair of a mode, a form and a padding occurs
    (mode, form, -2 if (row + column) % 2 else None)
    for row, mode in enumerate(["sum", "mean", "max", "weighted"])
    for column, form in enumerate(["rectangle", "offsets", "last_offset", "two_bags"])
]


@pytest.mark.parametrize(("mode", "form", "padding"), BAGS)
def test_bags_of_any_kind(mode, form, padding):
    def forward(m, x):
        bags = x.view(-1, 3) if form == "two_bags" else x
        kept, offsets = bags > (-1 if form == "rectangle" else 4), None
        if form != "rectangle":
            ends = F.pad(kept.sum(1).cumsum(0), (1, 0))
            bags, offsets = bags[kept], ends if form == "last_offset" else ends[:-1]
        weights = (bags / 3).sin().double() if mode == "weighted" else None
        return m.out(m.bag(bags, offsets, weights).view(len(x), -1, 12).square().sum(1))

    def repeats(count):
        words, labels = tokens(6)(count)
        return words.masked_fill(words == 10, 298), labels

    options = {"padding_idx": padding, "include_last_offset": form == "last_offset"}
    bag = nn.EmbeddingBag(300, 12, mode="sum" if mode == "weighted" else mode, **options)
    check(Net(forward, bag=bag, out=nn.Linear(12, 3)).double(), repeats, adam if padding else sgd)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_long_bags_from_a_short_table(mode):
    def forward(m, x):
        bags = x.view(-1, 3)
        return m.out(m.bag(bags, None, bags.double().sin() if mode == "sum" else None).view(len(x), -1))

    bag = nn.EmbeddingBag(11, 12, mode=mode, padding_idx=2)
    check(Net(forward, bag=bag, out=nn.Linear(24, 3)).double(), tokens(6))


def test_a_table_that_is_indexed():
    model = Net(lambda m, x: m.out(m.table[x - 3].flatten(1)), table=torch.randn(50, 5), out=nn.Linear(20, 3))
    check(model.double(), tokens(4))


def written_out(weight):
    def forward(m, x):
        return m.out(F.linear(x, weight(m)).tanh())

    return Net(forward, v=torch.randn(30, 40) / 6, g=torch.rand(30, 1) + 0.5, out=nn.Linear(30, 3))


SCALED = {
    "weight_norm": lambda: head(parametrizations.weight_norm(nn.Linear(40, 30)), width=30),
    "whole_norm": lambda: head(parametrizations.weight_norm(nn.Linear(40, 30), dim=None), width=30),
    "spectral_norm": lambda: head(parametrizations.spectral_norm(nn.Linear(40, 30)), width=30),
    "convolution": lambda: head(nn.Unflatten(1, (4, 10)), parametrizations.weight_norm(nn.Conv1d(4, 5, 3)), width=40),
    "quotient": lambda: written_out(lambda m: m.g * m.v / m.v.norm(dim=1, keepdim=True).clamp(min=1e-3)),
    "normalize": lambda: written_out(lambda m: 2 * F.normalize(m.v) * m.g),
    "constant": lambda: written_out(lambda m: m.v * 0.7),
}


@pytest.mark.parametrize("optimizer", [sgd, momentum, adam])
@pytest.mark.parametrize("name", SCALED)
def test_weights_that_are_scaled_by_rows(name, optimizer):
    check(SCALED[name]().double(), floats(40), optimizer)


@pytest.mark.parametrize(
    "weight",
    [lambda m: m.v / m.v.norm(dim=0), lambda m: m.v * m.g.softmax(0), lambda m: m.v / m.v.flip(0).norm(dim=1)[:, None]],
)
def test_a_factor_that_is_not_each_rows_own_is_left_to_autograd(weight):
    model = written_out(weight).double()
    reached = torch.autograd.grad(weight(model).sum(), [model.v, model.g], allow_unused=True)
    check(model, floats(40), general=[name for name, grad in zip("vg", reached, strict=True) if grad is not None])


def test_many_probes_of_a_normed_weight_are_refined_recorded_and_resumed(tmp_path):
    model = SCALED["weight_norm"]().double()
    experiment = Experiment(optimizer=momentum, model=model, data=floats(40)(24), probes=floats(40)(12), batch_size=12)
    run = experiment.tracked(rtol=1e-7, record=tmp_path / "run", memory_budget=400_000)
    assert run.verify().passed
    assert reference.worst_entry(run.contributions, experiment.reference(reference.midpoints(30)).contributions) < 1e-4
    replayed = lpk.replay(tmp_path / "run", model, cross_entropy, experiment.probes, rtol=1e-7)
    assert reference.worst_entry(replayed.contributions, run.contributions) < 1e-6


@pytest.mark.parametrize("optimizer", [sgd, adam])
@pytest.mark.parametrize("product", [torch.bmm, torch.matmul])
def test_a_stack_of_matrices_that_each_get_their_own_rows(product, optimizer):
    def forward(m, x):
        hidden = product(product(x.transpose(0, 1), m.up).tanh(), m.down.mT)
        return m.out(hidden.sum(0))

    model = Net(forward, up=torch.randn(3, 12, 16) / 3, down=torch.randn(3, 14, 16) / 4, out=nn.Linear(14, 3))
    check(model.double(), floats(3, 12), optimizer)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_the_experts_of_mixtral(implementation):
    import transformers

    if implementation == "grouped_mm" and torch.__version__ < "2.9":
        pytest.skip("transformers needs torch 2.9 for it")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=11, num_key_value_heads=2, initializer_range=0.2, experts_implementation=implementation, **sizes
    )
    language_model = transformers.MixtralForCausalLM(config)
    check(Net(lambda m, x: m.lm(x).logits.mean(1), lm=language_model), tokens(3), tolerance=1e-4)


def test_the_tangent_kernel_has_every_pair_of_forms():
    for name, build in SCALED.items():
        model, (a, b) = build().double(), (floats(40)(count) for count in (30, 2))
        for left, right in ((a, a), (a, b), (b, a)):
            expected = reference.tangent_kernel(copy.deepcopy(model), cross_entropy, left, right)
            kernel = lpk.loss_tangent_kernel(model, cross_entropy, left, right)
            assert reference.worst_entry(kernel, expected) < 1e-9, name
