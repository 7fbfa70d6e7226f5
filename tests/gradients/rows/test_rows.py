"""Models and batches whose rows are not one equal block for each sample."""

import contextlib
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, default_collate

import lpk
from lpk._gradients.rows.outputs import TracedOutput
from lpk._gradients.rows.ownership import RowOwners
from lpk._tracking.capture import second_pass
from lpk._tracking.checks import audit
from tests import reference
from tests.models import CASES, Net, Scale, cross_entropy, floats, mlp
from tests.training import Experiment, check_collated, plain_loop, sgd

pytestmark = pytest.mark.filterwarnings("error:The loop trains")
UNEVEN_LATER = [3, 3, 3, 3, 1, 5, 2, 4, 6, 2, 2]


def points(count, *shape):
    return list(zip(*floats(*shape or (4,))(count), strict=True))


def is_fast(tracker):
    return set(tracker.parameter_paths().values()) == {"fast"}


def graphs(sizes):
    return [(torch.randn(k, 4).double(), torch.randint(k, (2, 2 * k)), torch.randint(3, ())) for k in sizes]


def joined_graphs(samples):
    """An object with attributes, as graph libraries have."""
    x, edges, y = zip(*samples, strict=True)
    sizes = torch.tensor([len(nodes) for nodes in x])
    edges = torch.cat([own + start for own, start in zip(edges, sizes.cumsum(0) - sizes, strict=True)], 1)
    return types.SimpleNamespace(x=torch.cat(x), edges=edges, graph=torch.repeat_interleave(sizes), y=torch.stack(y))


def graph_network(between=None, wrap=lambda layer, h: layer(h), pool="sum"):
    def forward(m, b):
        h = m.between(m.first(b.x)).tanh()
        messages = wrap(m.message, h[b.edges[0]] - h[b.edges[1]] / 2).tanh()
        h = h.index_add(0, b.edges[1], messages)
        return m.out(h.new_zeros(len(b.y), 5).scatter_reduce(0, b.graph[:, None].expand_as(h), h, pool))

    parts = {"first": nn.Linear(4, 5), "message": nn.Linear(5, 5), "out": nn.Linear(5, 3)}
    return Net(forward, between=between or nn.Identity(), **parts).double()


def graph_loss(model, batch):
    return F.cross_entropy(model(batch), batch.y, reduction="none")


@pytest.mark.parametrize(
    "options",
    [{}, {"between": nn.Dropout(0.3)}, {"pool": "amax"}, {"wrap": lambda f, h: checkpoint(f, h, use_reentrant=False)}],
)
def test_graphs(options):
    tracker = check_collated(
        graph_network(**options), graphs(UNEVEN_LATER), graphs([2, 5, 3]), graph_loss, joined_graphs
    )
    assert is_fast(tracker) and tracker.result().verify().audited_steps == 3


def test_graphs_that_the_loop_augments():
    def change(b):
        edges = b.edges[:, torch.rand(b.edges.shape[1]) < 0.7]
        return types.SimpleNamespace(**vars(b) | {"x": b.x + torch.randn_like(b.x), "edges": edges})

    data = graphs(UNEVEN_LATER), graphs([2, 5])
    assert is_fast(check_collated(graph_network(), *data, graph_loss, joined_graphs, change=change))


def test_more_graphs_than_one_pass_can_label():
    check_collated(graph_network(), graphs([1, 2, 3] * 12), graphs([2, 3]), graph_loss, joined_graphs, size=36)


def one_step(model, batch, loss_fn, probes, dtype=None, **options):
    optimizer = sgd(model.parameters())
    with lpk.Tracker(model, optimizer, loss_fn, probes, quadrature="left", **options) as tracker:
        tracker.observe(batch, range(len(batch.y)))
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = loss_fn(model, batch).mean()
        loss.backward()
        optimizer.step()
    return tracker


def test_ragged_rows_under_batch_norm_a_reentrant_checkpoint_and_half_precision():
    batch, probes = joined_graphs(graphs([1, 5, 2, 4, 3, 3])), joined_graphs(graphs([2, 3]))

    def network(**options):
        torch.manual_seed(0)
        return graph_network(nn.BatchNorm1d(5), **options)

    # Under BatchNorm, a share is that of the sample's own rows.
    model, outputs, shares = network(), [], []
    for layer in (model.between, model.first, model.message, model.out):
        layer.register_forward_hook(lambda layer, _, output: outputs.append((layer, output)))
    loss = graph_loss(model, batch).mean()
    owners = {model.message: batch.graph[batch.edges[0]], model.out: torch.arange(6)}
    for i in range(6):
        share = {}
        for layer, output in outputs:
            own = (
                torch.autograd.grad(loss, output, retain_graph=True)[0] * (owners.get(layer, batch.graph) == i)[:, None]
            )
            grads = torch.autograd.grad(output, list(layer.parameters()), own, retain_graph=True)
            share |= zip(layer.parameters(), grads, strict=True)
        shares.append(reference.flat(share[parameter] for parameter in model.parameters()))
    expected = -0.1 * reference.jacobian_in_place(model.eval(), graph_loss, probes) @ torch.stack(shares).T

    for options in ({}, {"wrap": lambda f, h: checkpoint(f, h, use_reentrant=True)}):
        tracker = one_step(network(**options), batch, graph_loss, probes)
        assert reference.worst_entry(tracker.result().contributions, expected) < 1e-9
        assert is_fast(tracker) and tracker.result().verify().audited_steps == 1
    batch.x, probes.x = batch.x.float(), probes.x.float()
    for dtype in (torch.bfloat16, torch.float16):
        tracker = one_step(network().float(), batch, graph_loss, probes, dtype)
        assert reference.worst_entry(tracker.result().contributions, expected) < 0.05
        assert is_fast(tracker) and not tracker.result().notes


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_documents_packed_into_one_row_of_a_float64_llama(attention):
    def loss_fn(model, batch):
        positions = batch["position_ids"]
        logits = model(input_ids=batch["input_ids"], position_ids=positions, use_cache=False).logits
        losses = F.cross_entropy(logits[0, :-1], batch["labels"][0, 1:], reduction="none")
        document = (positions[0] == 0).cumsum(0) - 1
        return losses.new_zeros(int(document[-1]) + 1).index_add(0, document[1:], losses) / 4

    def documents(lengths):
        return [{"input_ids": torch.randint(40, (length + 1,)).tolist()} for length in lengths]

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    import transformers

    config = transformers.LlamaConfig(vocab_size=40, initializer_range=0.3, attn_implementation=attention, **sizes)
    model, pack = transformers.LlamaForCausalLM(config).double(), transformers.DataCollatorWithFlattening()
    # Its norms compute in float32.
    assert is_fast(check_collated(model, documents(UNEVEN_LATER), documents([2, 4]), loss_fn, pack, tolerance=1e-5))


def tagged(counts):
    labels = [torch.randint(11, (6,)).masked_fill(torch.arange(6) >= count, -100) for count in counts]
    return [(torch.randint(11, (6,)), own) for own in labels]


def tagger():
    return Net(lambda m, x: m.mix(m.embed(x).cumsum(1)).tanh(), embed=nn.Embedding(11, 5), mix=nn.Linear(5, 5)).double()


@pytest.mark.parametrize("random_mask", [False, True])
def test_a_tied_output_layer_on_labelled_tokens_only(random_mask):
    def loss_fn(model, batch):
        keep = batch[1] >= 0
        if random_mask and model.training:
            keep = keep & ((torch.rand(keep.shape) < 0.6) | (torch.arange(6) == 0))
        losses = F.cross_entropy(F.linear(model(batch[0])[keep], model.embed.weight), batch[1][keep], reduction="none")
        return losses.new_zeros(len(keep)).index_add(0, keep.nonzero()[:, 0], losses) / 4

    assert is_fast(check_collated(tagger(), tagged(UNEVEN_LATER), tagged([2, 5]), loss_fn))


def test_a_training_row_with_no_labelled_token_has_no_share():
    def sums(model, batch):
        return F.cross_entropy((model(batch[0]) @ model.embed.weight.T).mT, batch[1], reduction="none").sum(1)

    model, batch, probes = tagger(), default_collate(tagged([3, 0, 5, 1])), default_collate(tagged([2, 4]))

    def loss_fn(model, batch):
        return sums(model, batch) / (batch[1] >= 0).sum(1)

    shares = reference.jacobian(model, sums, batch) / 9
    expected, optimizer = -0.1 * reference.jacobian(model, loss_fn, probes) @ shares.T, sgd(model.parameters())
    with lpk.Tracker(model, optimizer, loss_fn, probes, quadrature="left") as tracker:
        tracker.observe(batch, range(4))
        optimizer.zero_grad()
        (sums(model, batch).sum() / 9).backward()
        optimizer.step()
    assert reference.worst_entry((run := tracker.result()).contributions, expected) < 1e-9
    assert run.self_influence[1] == 0 and run.bound().complexity > 0 and not run.notes


@pytest.mark.parametrize("size", [2, 3])
def test_experts_at_small_batch_sizes(size):
    assert is_fast(check_collated(CASES["experts"].model(), points(12), points(2), cross_entropy, size=size))


def test_preference_pairs_joined_by_the_collator():
    def loss_fn(model, rows):
        chosen, rejected = model(rows)[:, 0].chunk(2)
        return -F.logsigmoid(chosen - rejected)

    pairs = list(torch.randn(30, 2, 4).double())
    check_collated(mlp().double(), pairs[:10], pairs[10:], loss_fn, lambda rows: torch.stack(rows, 1).flatten(0, 1))


def test_bags_with_offsets():
    def join(bags):
        sizes = torch.tensor([len(tokens) for tokens, _ in bags])
        return torch.cat([tokens for tokens, _ in bags]), sizes.cumsum(0) - sizes, torch.stack([y for _, y in bags])

    def loss_fn(model, batch):
        return F.cross_entropy(model(*batch[:2]), batch[2], reduction="none")

    bags = [(torch.randperm(99)[:size], torch.randint(3, ())) for size in [*UNEVEN_LATER, 1, 1, 1]]
    model = Net(lambda m, *bag: m.out(m.bag(*bag).tanh()), bag=nn.EmbeddingBag(99, 5), out=nn.Linear(5, 3)).double()
    check_collated(model, bags[:-3], bags[-3:], loss_fn, join)


@pytest.mark.parametrize("loops", ["model", "loss_fn"])
def test_a_list_of_images_of_different_sizes(loops):
    def loss_fn(model, batch):
        logits = model(batch[0]) if loops == "model" else torch.cat([model([image]) for image in batch[0]])
        return F.cross_entropy(logits, torch.stack(batch[1]), reduction="none")

    def forward(m, images):
        return torch.stack([m.out(m.conv(image[None]).tanh().mean((0, 2, 3))) for image in images])

    images = [(torch.randn(3, 3 + k % 2, 4).double(), torch.tensor(k % 3)) for k in range(11)]
    model = Net(forward, conv=nn.Conv2d(3, 4, 2), out=nn.Linear(4, 3)).double()
    assert is_fast(check_collated(model, images[:8], images[8:], loss_fn, lambda rows: tuple(zip(*rows, strict=True))))


def shared_positions(samples):
    return *default_collate(samples), torch.arange(4)


def time_first(samples):
    x, y = default_collate(samples)
    return x.transpose(0, 1), y


def sparse(samples):
    x, y = default_collate(samples)
    return x.flatten(1).to_sparse(), y


@pytest.mark.parametrize(
    ("collate", "forward"),
    [
        (shared_positions, lambda m, b: m.net((b[0] + m.place(b[2])).tanh()).mean(1)),
        (time_first, lambda m, b: m.net(b[0].cumsum(0) + m.place.weight[:, None])[-1]),
        (sparse, lambda m, b: m.net(m.wide(b[0]))),
    ],
)
def test_batches_with_as_many_samples_as_positions_and_features(collate, forward):
    model = Net(forward, net=mlp(), place=nn.Embedding(4, 4), wide=nn.Linear(16, 4)).double()
    check_collated(
        model, points(11, 4, 4), points(4, 4, 4), lambda m, b: F.cross_entropy(m(b), b[1], reduction="none"), collate
    )


def test_a_pass_that_cannot_be_repeated_takes_the_general_path():
    def forward(m, x):
        order = torch.randperm(len(x), generator=m.generator if m.training else torch.Generator().manual_seed(0))
        return m.out(m.first(x[order]).tanh()[order.argsort()])

    model = Net(forward, first=nn.Linear(4, 5), out=nn.Linear(5, 3), generator=torch.Generator()).double()
    assert (
        check_collated(model, points(12), points(2), cross_entropy, size=6).parameter_paths()["first.bias"] == "general"
    )


@pytest.mark.parametrize("margin", [lambda top, own: top - own, lambda top, own: (top - own - 0.1).relu()])
def test_rows_get_credit_where_only_the_loops_loss_has_a_gradient(margin):
    def margins(model, batch):
        logits = model(batch[0])
        return margin(logits.amax(1), logits[torch.arange(len(logits)), batch[1]])

    experiment = Experiment(
        loop=lambda loop: [loop.step(b, losses=cross_entropy(loop.model, b[:2])) for b in loop.loader]
    )
    experiment.loss_fn = margins
    with pytest.warns(UserWarning, match="another loss"):
        run = experiment.tracked(quadrature="trapezoid")
    assert reference.worst_entry(run.contributions, experiment.reference().contributions) < 1e-9


def test_moved_rows_get_credit_past_a_margin_that_is_met():
    def sorting(m, x):
        order = x[:, 0].argsort()
        return m.net(x[order])[order.argsort()]

    experiment = Experiment(
        loop=lambda loop: [loop.step(b, losses=cross_entropy(loop.model, b[:2])) for b in loop.loader],
        model=Net(sorting, net=mlp()).double(),
    )
    experiment.loss_fn = lambda model, batch: F.multi_margin_loss(model(batch[0]), batch[1], 1, 0.01, reduction="none")
    assert not experiment.loss_fn(experiment.model, experiment.dataset.data).all()
    with pytest.warns(UserWarning, match="another loss"):
        run = experiment.tracked(quadrature="trapezoid")
    assert reference.worst_entry(run.contributions, experiment.reference().contributions) < 1e-9


def test_a_layer_that_is_called_twice_on_the_same_values():
    def forward(m, x):
        shifted = m.shift(torch.ones_like(x)).roll(1, 0)
        return m.net(x * shifted + m.shift(torch.ones_like(x)))

    check_collated(Net(forward, shift=nn.Linear(4, 4), net=mlp()).double(), points(8), points(2), cross_entropy)


@pytest.mark.parametrize("unsorts_before_the_last_layer", [False, True])
def test_a_loss_fn_that_sorts_otherwise_than_the_loop_did(unsorts_before_the_last_layer):
    def loss_fn(model, batch):
        order, cut = batch[0][:, 0].argsort(), 2 if unsorts_before_the_last_layer else 3
        h = batch[0][order]
        for number, layer in enumerate(model, 1):
            h = layer(h)[order.argsort()] if number == cut else layer(h)
        return F.cross_entropy(h, batch[1], reduction="none")

    refusal = pytest.raises(lpk.LPKError, match="does not repeat it.*observe")
    with contextlib.nullcontext() if unsorts_before_the_last_layer else refusal:
        check_collated(
            mlp().double(), points(8), points(2), loss_fn, change=lambda b: (b[0] + 3 * torch.randn(4, 4), b[1])
        )


def test_a_float64_t5_is_audited_beside_its_shared_position_bias():
    def loss_fn(model, tokens):
        return F.cross_entropy(
            model(tokens, decoder_input_ids=tokens).logits.mT, tokens.flip(1), reduction="none"
        ).mean(1)

    import transformers

    config = transformers.T5Config(vocab_size=11, d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2)
    model, texts = transformers.T5ForConditionalGeneration(config).double(), list(torch.randint(11, (6, 4)))
    assert check_collated(model, texts[:4], texts[4:], loss_fn, tolerance=1e-5).result().verify().audited_steps == 1


def test_the_users_graph_is_run_backward_only_once():
    live = {}

    class Once(Scale):
        @staticmethod
        def backward(ctx, grad):
            live[id(ctx)] = live.get(id(ctx), 0) + 1
            return Scale.backward(ctx, grad)

    def loop(loop):
        for batch in loop.loader:
            loss, node = loop.weighted(batch), loop.model.node
            live.pop(id(node), None)
            loop.optimizer.zero_grad(), loss.backward(), loop.optimizer.step()
            assert live[id(node)] == 1

    def forward(m, x):
        m.node = (h := Once.apply(m.first(x), torch.full((5,), 2.0, dtype=x.dtype))).grad_fn
        return m.out(h.tanh())

    experiment = Experiment(model=Net(forward, first=nn.Linear(4, 5), out=nn.Linear(5, 3)).double(), loop=loop)
    assert experiment.tracked().verify().audited_steps == 3 and is_fast(experiment.last.tracker)


@pytest.mark.parametrize("name", ["mlp", "conv2d", "transposed", "norms", "batch_norm", "encoder", "gpt2", "bert"])
def test_a_model_that_moves_no_rows_needs_no_second_pass(name, monkeypatch):
    monkeypatch.setattr(audit, "FIRST_STEPS", 0)
    monkeypatch.setattr(second_pass.SecondPass, "__init__", None)
    assert Experiment(name, lambda loop: plain_loop(loop, 1)).tracked(probes=None).times_seen.sum() == 10


def test_probes_that_cannot_be_cut_can_be_grouped_refined_replayed_and_followed_by_a_flow(tmp_path):
    model, samples = graph_network(), graphs([2, 5, 3])
    batch = joined_graphs(samples)
    expected = reference.jacobian_in_place(model, graph_loss, batch)
    kernel = lpk.loss_tangent_kernel(model, graph_loss, batch, memory_budget=1)
    assert reference.worst_entry(kernel, expected @ expected.T) < 1e-9
    model.zero_grad()
    one_step(model, batch, graph_loss, None, record=tmp_path)
    apart = lpk.replay(tmp_path, model, graph_loss, DataLoader(samples, 1, collate_fn=joined_graphs), rtol=1e-9)
    whole = lpk.replay(tmp_path, model, graph_loss, batch, rtol=1e-9)
    grouped = lpk.replay(tmp_path, model, graph_loss, batch, rtol=1e-9, probe_groups=[0, 1, 0])
    assert whole.verify() and reference.worst_entry(whole.contributions, apart.contributions) < 1e-7
    assert reference.worst_entry(grouped.contributions[0], apart.contributions[::2].mean(0)) < 1e-7
    assert lpk.gradient_flow(model, graph_loss, batch, times=[0, 0.01, 0.02], batch_size=2).verify()


@pytest.mark.parametrize("form", [list, lambda samples: TensorDataset(*default_collate(samples))])
def test_probes_given_as_samples_are_collated_as_the_loader_does(form):
    def collate(samples):
        x, y = default_collate(samples)
        return 2 * x, y

    model, probes = mlp().double(), points(2)
    for watched, expected in ((True, collate(probes)), (False, default_collate(probes))):
        with lpk.Tracker(model, sgd(model.parameters()), cross_entropy, form(probes)) as tracker:
            if watched:
                tracker.watch(DataLoader(points(4), 2, collate_fn=collate))
        torch.testing.assert_close(tracker.result().initial_loss, cross_entropy(model, expected).detach())


def contrastive(model, batch, reduction="none"):
    return F.cross_entropy(
        model(batch[0]) @ model(batch[0].flip(1)).T, torch.arange(len(batch[0])), reduction=reduction
    )


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (contrastive, "beside other samples.*contrastive"),
        (lambda m, b: cross_entropy(m, (b[0] + torch.randn_like(b[0]), b[1])), "random.*noise in the batch"),
    ],
)
@pytest.mark.parametrize("count", [5, 40])
def test_probes_without_a_loss_of_their_own_are_refused_with_the_remedy(loss_fn, message, count):
    model = mlp().double()
    with pytest.raises(lpk.LPKError, match=message):
        lpk.Tracker(model, sgd(model.parameters()), loss_fn, floats(4)(count))


def one_view(model, batch, reduction="none"):
    return F.cross_entropy((views := model(batch[0])) @ views.T, torch.arange(len(views)), reduction=reduction)


def test_a_contrastive_loss_is_named_and_the_recipe_adds_up():
    def loop(loop):
        for batch in loop.loader:
            loop.optimizer.zero_grad()
            contrastive(loop.model, batch, "mean").backward()
            loop.optimizer.step()

    experiment = Experiment(loop=loop)
    experiment.loss_fn = contrastive
    assert "contrastive" in experiment.tracked(probes=None).notes[0]
    experiment.loss_fn = lambda model, batch: -(model(batch[0]) * model(batch[0].flip(1))).sum(1)
    with pytest.warns(UserWarning, match="another loss"):
        run = experiment.tracked()
    assert run.verify() and run.verify().audited_steps == 3 and not run.unattributed.any()


def by_autograd_grad(model, batch):
    grads = torch.autograd.grad(cross_entropy(model, batch).mean(), list(model.parameters()))
    for parameter, grad in zip(model.parameters(), grads, strict=True):
        parameter.grad = grad


@pytest.mark.parametrize(
    ("loss_fn", "backward", "message"),
    [
        (one_view, lambda m, b: one_view(m, b, "mean").backward(), "depend on other samples.*contrastive"),
        (cross_entropy, by_autograd_grad, "no loss.backward.*autograd.grad"),
        (cross_entropy, lambda m, b: m[0].weight.sum().backward(), "reached no layer"),
    ],
)
def test_a_step_without_shares_is_refused_for_its_true_cause(loss_fn, backward, message):
    model, batch = mlp().double(), floats(4)(4)
    with lpk.Tracker(model, optimizer := sgd(model.parameters()), loss_fn) as tracker:
        tracker.observe(batch, range(4))
        backward(model, batch)
        with pytest.raises(lpk.LPKError, match=message):
            optimizer.step()


@pytest.mark.parametrize("as_vector", [False, True])
def test_task_weights_after_the_mean_are_named_and_before_it_are_right(as_vector):
    def tasks(model, batch):
        return torch.stack([cross_entropy(model, batch), model(batch[0]).square().mean(1)])

    def loss_fn(model, batch):
        return (tasks(model, batch).T * model.weights.exp() - model.weights).sum(1)

    def loop(loop):
        for batch in loop.loader:
            loop.optimizer.zero_grad()
            means, weights = tasks(loop.model, batch[:2]).mean(1), loop.model.weights
            total = means @ weights.exp() if as_vector else means[0] * weights[0].exp() + weights[1].exp() * means[1]
            (total - weights.sum()).backward()
            loop.optimizer.step()

    model = Net(lambda m, x: m.net(x), net=mlp(), weights=torch.tensor([0.2, -0.3])).double()
    check_collated(model, points(8), points(2), loss_fn)
    experiment = Experiment(model=model, loop=loop)
    experiment.loss_fn = lambda model, batch: loss_fn(model, batch[:2])
    cause = experiment.tracked().verify().cause
    assert "after the mean" in cause and "regularizer" not in cause


@pytest.mark.parametrize(
    ("forward", "labelled"),
    [
        (lambda m, x: m.second(m.first(x).relu()), 1),
        (lambda m, x: m.second(m.first(x).flip(0)).flip(0), 2),  # the rows are moved in between
        (lambda m, x: m.second(h := m.first(x)) + h, 2),  # gradient goes round the second layer
        (lambda m, x: m.second(m.first(x)[:, None].expand(-1, 2, -1).cumsum(1)).sum(1), 1),
    ],
)
def test_rows_that_only_lead_to_labelled_ones_share_their_labels(forward, labelled):
    owners, seen = torch.tensor([2, 0, 0, 1, 2]), []
    model = Net(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4)).double()
    for layer in (model.first, model.second):
        layer.register_forward_hook(lambda _, __, output: seen.append(TracedOutput.of(output, None, ())))
    x = torch.randn(5, 4, dtype=torch.float64)
    rows = RowOwners(x.new_zeros(3).index_add(0, owners, model(x).square().sum(1)), seen).rows
    assert torch.equal(rows[seen[0]].owners([5]), owners) and len(set(map(id, rows.values()))) == labelled
