"""Every model and every feature on a device, entry by entry as on the CPU: the imitated one, and any real one."""

import copy
import dataclasses
import functools
import tempfile
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, TensorDataset

import lpk
from lpk import bounds, influence, nas, ntk, removal
from tests import imitated_device
from tests.models import CASES, Net, cross_entropy, floats, mlp
from tests.processes import FRESH

CPU = torch.device("cpu")
REAL = [kind for kind in ("cuda", "mps", "xpu") if getattr(torch, kind).is_available()]
TOLERANCES = {torch.float32: 2e-3, torch.float64: 1e-7}
QUIET = {"progress": False}


def prepare(kind):
    warnings.simplefilter("error", UserWarning)  # which is how a tracker says that it has stopped
    warnings.filterwarnings("ignore", module="torch")
    torch.backends.cudnn.allow_tf32 = False
    if kind == imitated_device.NAME:
        imitated_device.register()


@dataclasses.dataclass
class Device:
    """A kind of device, and the process of its own in which it is used."""

    kind: str
    process: ProcessPoolExecutor

    def run(self, function, *args):
        return self.process.submit(function, self.kind, *args).result(300)


@pytest.fixture(scope="module", params=[imitated_device.NAME, *REAL])
def device(request):
    if request.param == imitated_device.NAME and not imitated_device.IS_POSSIBLE:
        pytest.skip("this torch cannot make a device in Python")
    with ProcessPoolExecutor(1, FRESH, prepare, (request.param,)) as process:
        yield Device(request.param, process)


@dataclasses.dataclass
class Setting:
    """Where a scenario runs. As in most programs, the data stays on the CPU until the loop or lpk moves it."""

    device: torch.device
    dtype: torch.dtype
    folder: Path
    draws_alike: bool

    def model(self, model):
        for module in () if self.draws_alike else model.modules():
            vars(module).update({name: 0.0 for name in ("p", "dropout") if type(vars(module).get(name)) is float})
        return model.to(self.dtype).to(self.device)

    def data(self, data):
        return tree_map_only(
            Tensor, lambda tensor: tensor.to(self.dtype) if tensor.is_floating_point() else tensor, data
        )

    def moved(self, batch):
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), batch)

    def problem(self, name="mlp", samples=8):
        case = CASES[name]
        return self.model(case.build()), self.data(case.data(samples)), self.data(case.data(3))

    def train(self, tracker, model, optimizer, data, loss_fn=cross_entropy, epochs=1, move=None, clip=None):
        columns = data.values() if isinstance(data, dict) else data
        samples = [dict(zip(data, row)) if isinstance(data, dict) else row for row in zip(*columns)]  # noqa: B905
        loader = tracker.watch(DataLoader(samples, 4, generator=torch.Generator()))
        torch.manual_seed(1)  # from here the CPU and the imitated device draw the same
        for _ in range(epochs):
            for batch in loader:
                optimizer.zero_grad()
                loss_fn(model, (move or self.moved)(batch)).mean().backward()
                if clip:
                    nn.utils.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()

    def tracked(self, model, data, probes, loss_fn=cross_entropy, optimizer=None, loop=None, **options):
        optimizer = (optimizer or sgd)(model.parameters())
        with lpk.Tracker(model, optimizer, loss_fn, probes, **{"quadrature": "trapezoid", **options}) as tracker:
            self.train(tracker, model, optimizer, data, loss_fn, **loop or {})
        return tracker


sgd = functools.partial(torch.optim.SGD, lr=0.1)
adam = functools.partial(torch.optim.AdamW, lr=0.02, betas=(0.01, 0.9), eps=1e-3)


def entries(run):
    assert not run.stopped and run.contributions.is_cpu
    return [run.contributions, run.kernel, run.self_influence, run.final_loss, run.times_seen, sorted(run.other)]


def compare(kind, scenario, dtype, *args):
    """Assert that `scenario(setting, *args)` returns the same on the device as on the CPU."""
    results, imitated_device.DeviceModule.has_float64 = [], dtype == torch.float64
    for device in (CPU, torch.device(kind, 0)):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            results.append(scenario(Setting(device, dtype, Path(folder), kind == imitated_device.NAME), *args))
    for number, (expected, found) in enumerate(zip(*results, strict=True)):
        if isinstance(expected, Tensor | float):
            expected, found = (torch.as_tensor(value).detach().cpu().double() for value in (expected, found))
            limit = TOLERANCES[dtype] * float(expected.abs().max())
            torch.testing.assert_close(found, expected, rtol=0, atol=limit, msg=f"Result {number}: {{}}".format)
        else:
            assert found == expected, f"Result {number}: {found} is not {expected}"


def refusals(kind):
    imitated_device.DeviceModule.has_float64 = False
    own, cpu = torch.ones(3, device=kind), torch.ones(3)
    for mixed in (lambda: own + cpu, lambda: cpu.add_(own), lambda: torch.cat([own, cpu]), lambda: cpu[own.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    for wide in (own.double, lambda: cpu.double().to(kind), lambda: own.to("cpu", torch.float64)):
        with pytest.raises(TypeError, match="no float64"):
            wide()
    state = torch.get_rng_state()
    assert torch.rand(3, device=kind).ne(torch.rand(3, device=kind)).all() and state.equal(torch.get_rng_state())
    threads, leaf = [], own.clone().requires_grad_()
    leaf.register_hook(lambda _: threads.append(threading.get_ident()))
    leaf.sum().backward()
    assert threads != [threading.get_ident()]
    assert (own[cpu.long()] * cpu.sum()).tolist() == [3, 3, 3]


def test_the_imitated_device_refuses_what_a_gpu_does(device):
    if device.kind == imitated_device.NAME:
        device.run(refusals)


def training(on, name):
    tracker = on.tracked(*on.problem(name, 4), CASES[name].loss_fn)
    run = tracker.result()
    return [*entries(run), run.notes, tracker.parameter_paths()]


@pytest.mark.parametrize("name", CASES)
def test_a_model(device, name):
    device.run(compare, training, torch.float32, name)


def training_on_tapes(on, name):
    tracker = on.tracked(*on.problem(name, 4), CASES[name].loss_fn, loop={"epochs": 9})
    assert tracker._accountant._accounts.probes.probes.tapes.replays and tracker._loop._steady_loss.tapes.replays
    return [*entries(run := tracker.result()), run.notes]


@pytest.mark.parametrize("name", ["batch_norm", "tied"])
def test_the_short_path(device, name):
    device.run(compare, training_on_tapes, torch.float32, name)


def adam_with_a_sweep_from_disk(on):
    options = {"memory_budget": 1, "spill_dir": on.folder, "quadrature": "adaptive", "kernel": "history"}
    with mock.patch("tempfile.TemporaryFile", wraps=tempfile.TemporaryFile) as spill:
        run = on.tracked(*on.problem("tied"), optimizer=adam, loop={"epochs": 3, "clip": 0.5}, **options).result()
    assert spill.called and run.verify().passed
    return entries(run)


def resuming(on):
    model, data, probes = on.problem("batch_norm")
    optimizer, runs = adam(model.parameters()), []
    for resumes in (False, True):
        with lpk.Tracker(
            model, optimizer, cross_entropy, probes, probe_groups=[0, 1, 1], parts={"a": ["0.*"]}
        ) as tracker:
            if resumes:
                tracker.load_state_dict(torch.load(on.folder / "state"))
            on.train(tracker, model, optimizer, data)
            torch.save(tracker.state_dict(), on.folder / "state")
        runs.append(tracker.result())
    runs[1].save(on.folder / "run")
    return [*entries(lpk.load(on.folder / "run")), *runs[1].parts.values()]


def tokens_that_wait_on_disk(on):
    model, data, probes = on.problem("tied", 4)
    options = {"tokens": True, "memory_budget": 1, "spill_dir": on.folder, "quadrature": "trapezoid"}
    state = on.tracked(model, data, probes, optimizer=adam, **options).state_dict()
    with lpk.Tracker(model, adam(model.parameters()), cross_entropy, probes, **options) as tracker:
        tracker.load_state_dict(state)
    run = tracker.result()
    return [run.tokens(1), *entries(run)]


def recording_shares(on):
    model, data, probes = on.problem("embedding")
    on.tracked(model, data, None, optimizer=adam, record=on.folder / "run")
    return entries(lpk.replay(on.folder / "run", model, cross_entropy, probes, **QUIET))


def recording_batches(on):
    model, data, probes = on.problem("dropout")
    on.tracked(model, data, None, optimizer=adam, loop={"clip": 0.5}, record=on.folder / "run", record_as="batches")
    recording = on.folder / "run", model, cross_entropy
    retrained, effects = removal.retrain(*recording, without=[1]), removal.effects(*recording, probes, **QUIET)
    replayed = lpk.replay(*recording, probes, **QUIET)
    return [*entries(replayed), *retrained.parameters(), effects.if_removed]


def bounds_of_a_model(on):
    model, data, probes = on.problem()
    start = copy.deepcopy(model).state_dict()

    def train(model, data, probes):
        return on.tracked(model, data, probes, kernel="history").result()

    resampled = bounds.resample(model, train, probes, data, sets=2, **QUIET)
    path = train(model, data, probes).bound()
    chord = bounds.chord(model, start, cross_entropy, data, samples=4, **QUIET)
    gap = bounds.held_out_gap(model, cross_entropy, data, probes)
    kernel, labels = ntk.empirical(model, data[0], trace=True), on.moved(torch.tensor([1, -1] * 4))
    baselines = [bounds.spectral([model[0].weight], samples=8), bounds.arora(kernel, labels)]
    found = [resampled, path, chord, bounds.infinite_width(kernel, rkhs_norm=1, time=1)]
    return [*(bound.complexity for bound in found), *(baseline.value for baseline in baselines), gap.value]


def rankings(on):
    model, data, probes = on.problem()
    run, labels = on.tracked(model, data, probes).result(), on.moved(data[1])
    cosines = influence.alignment(model, cross_entropy, probes, data, **QUIET)
    explained = influence.explain(run, 0, alignment=on.moved(on.data(cosines)), labels=labels)
    among = on.moved(torch.arange(5))
    tables = influence.helpful(run, among[1], among=among), influence.totals(run, labels)
    assert all(map(str, (explained, *tables)))
    return [cosines, influence.core_set(run, 0.5, labels=labels)]


def an_index(on):
    found = []
    for name in ("batch_norm", "tied", "weight_norm", "fused_experts"):
        model, data, probes = on.problem(name)
        torch.save(model.state_dict(), on.folder / "1.pt")
        data[0][0] = torch.nan if data[0].is_floating_point() else 0
        checkpoints = [on.folder / "1.pt", {key: 1.1 * value for key, value in model.state_dict().items()}]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The loss or gradient of training sample 0 is")
            index = lpk.build_index(model, cross_entropy, data, checkpoints=checkpoints, width=1024, **QUIET)
        scores = index.query(on.moved(probes), by="removal", probe_groups=on.moved(torch.tensor([0, 1, 0])))
        found += [index.query(probes, top=2).values, scores.values, influence.label_errors(index)]
    return [*found, scores.verify(lambda keep, seed: on.problem(name)[0], subsets=4, **QUIET).retrained]


def kernels(on):
    model, data, probes = on.problem()
    (x, y), others = on.moved(data), on.moved(probes[0])
    found = [ntk.empirical(model, data[0], others), lpk.loss_tangent_kernel(model, cross_entropy, data, probes)]
    kernel, targets = ntk.mlp(x, depth=1, **QUIET).ntk, (y - 1).to(x)
    machines = ntk.fit_machine(kernel, targets, ridge=0.1), ntk.kernel_flow(kernel, targets, times=[0.5])
    machines += (ntk.kernel_descent(kernel, targets, learning_rate=0.1, steps=2),)
    found += [machine.predict(ntk.mlp(others, x, depth=1, **QUIET).ntk) for machine in machines]
    found += [
        ntk.conv(x[:, None], depth=1, filter_size=3, head="flatten", activation=torch.tanh, nodes=16, **QUIET).ntk
    ]
    found += [ntk.scaled_spectrum(ntk.two_layer_kernels(x, width=9).ntk, kernel, width=9)]
    found += [ntk.random_feature_regression(x, targets, others, width=9, ridge=0.1)]
    found += [ntk.deformed_semicircle([0.1], x / x.norm(dim=1, keepdim=True))]
    wide = data[0].double().numpy()
    return [*found, ntk.train_network(model, wide, wide[:, :3], learning_rate=0.1, steps=2)(x)]


def flow(on):
    model, data, probes = on.problem()
    return entries(lpk.gradient_flow(model, cross_entropy, data, probes, times=[0, 0.01], rtol=1e-3, **QUIET))


def search(on):
    def score(name, complexity):
        on.moved(torch.zeros(3)).normal_()
        candidates = {name: lambda: on.model(CASES[name].build())}
        return nas.search(candidates, cross_entropy, loader, optimizer=sgd, complexity=complexity, **QUIET).scores[name]

    loader = DataLoader(TensorDataset(*on.problem(samples=4)[1]), 4)
    assert score("dropout", "path").gene == pytest.approx(score("dropout", "path").gene, rel=1e-5)
    return [score("mlp", "chord").gene]


def by_lengths(m, x, lengths):
    """As many models do, it packs by lengths on the CPU, and makes a mask there."""
    packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    mask = (torch.arange(x.shape[1]) < lengths[:, None]).to(x)
    return m.out(m.rnn(packed)[1][0] + (x * mask[..., None]).sum(1))


def lengths_that_stay_on_the_cpu(on):
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0], batch[2]), batch[1], reduction="none")

    model = on.model(Net(by_lengths, rnn=nn.RNN(4, 4), out=nn.Linear(4, 3)))
    data, probes = (on.data((*floats(2, 4)(count), 1 + torch.arange(count) % 2)) for count in (4, 2))
    loop, folder = {"move": lambda batch: [*on.moved(batch[:2]), batch[2]]}, on.folder / "run"
    run = on.tracked(model, data, probes, loss_fn, loop=loop, record=folder, record_as="batches").result()
    retrained = removal.retrain(folder, model, loss_fn, without=[1])
    kernel = ntk.empirical(Net(lambda m, inputs: m.net(*inputs), net=model), probes[::2])
    score = nas.gene(model, loss_fn, DataLoader(TensorDataset(*data), 4), optimizer=sgd)
    return [*entries(run), *retrained.parameters(), kernel, score.gene]


def a_batch_that_is_packed(on):
    model = on.model(Net(lambda m, x: m.out(m.rnn(x)[1][0]), rnn=nn.RNN(4, 4), out=nn.Linear(4, 3)))
    batch = rnn.pack_sequence([torch.randn(length, 4) for length in (3, 2, 2, 1, 1)]), torch.randint(3, (5,))
    return [lpk.loss_tangent_kernel(model, cross_entropy, batch)]


def data_in_float64_that_loss_fn_casts(on):
    def loss_fn(model, batch):
        return cross_entropy(model, on.moved(on.data(batch)))

    model, data, probes = on.model(mlp()), floats(4)(4), floats(4)(2)
    options = {"loop": {"move": lambda batch: batch}, "record": on.folder / "run", "record_as": "batches"}
    run = on.tracked(model, data, probes, loss_fn, **options).result()
    return [*entries(run), *removal.retrain(on.folder / "run", model, loss_fn, without=[1]).parameters()]


def linear_maps_without_a_second_pass(on):
    with mock.patch("lpk._tracking.capture.second_pass.SecondPass.label", None):
        return entries(on.tracked(*on.problem("tied", 4)).result())


def dropout_in_attention(on):
    """Its effect on the losses is no larger than what two ways of computing them may differ by."""

    def forward(m, x):
        attended = F.scaled_dot_product_attention(*[x[:, None]] * 3, dropout_p=0.1)
        return m.out(x.mean(1) + 1e-3 * attended.mean((1, 2)))

    def draws_in_vain(m, x):
        return m.out(x.mean(1) + (torch.rand((), device=x.device) < 2))

    probes = on.data(floats(5, 8)(3))
    with pytest.raises(lpk.LPKError, match="must not be random"):
        lpk.loss_tangent_kernel(on.model(Net(forward, out=nn.Linear(8, 3))), cross_entropy, probes)
    return [lpk.loss_tangent_kernel(on.model(Net(draws_in_vain, out=nn.Linear(8, 3))), cross_entropy, probes)]


FEATURES = [
    adam_with_a_sweep_from_disk,
    resuming,
    tokens_that_wait_on_disk,
    recording_shares,
    recording_batches,
    bounds_of_a_model,
    rankings,
    an_index,
    kernels,
    flow,
    search,
    lengths_that_stay_on_the_cpu,
    a_batch_that_is_packed,
    data_in_float64_that_loss_fn_casts,
    linear_maps_without_a_second_pass,
    dropout_in_attention,
]


@pytest.mark.parametrize("scenario", FEATURES)
def test_a_feature(device, scenario):
    device.run(compare, scenario, torch.float32)


@pytest.mark.parametrize("scenario", [tokens_that_wait_on_disk, recording_shares, kernels])
def test_what_stays_on_the_cpu_for_lack_of_float64_also_works_on_a_device_that_has_it(device, scenario):
    if device.kind == "mps":
        pytest.skip("MPS has no float64")
    device.run(compare, scenario, torch.float64)
