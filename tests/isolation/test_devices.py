"""What only a GPU does, as far as it can be forced or imitated on the CPU."""

import contextlib
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import lpk
import lpk.bounds
import lpk.nas
from lpk._gradients.rows.graph import Graph
from lpk._isolation import randomness
from lpk._isolation.own_work import own_work
from lpk._ranks import Ranks
from lpk._torch import precision
from lpk._tracking.unwrapping import unwrap
from tests import reference
from tests.models import CASES, Net, cross_entropy, mlp
from tests.training import Experiment, momentum, sgd

CUDA = torch.device("cuda", 0)


def switches(kind):
    return [switch.read() for switch in precision.switches(kind)]


@pytest.fixture
def as_a_gpu(monkeypatch):
    """The CPU goes by the switches of CUDA, under which convolutions use TensorFloat-32 by default."""
    real = precision.switches
    monkeypatch.setattr(precision, "switches", lambda kind: real("cuda"))


def rounded_if_allowed(tensor):
    """To the ten bits of TensorFloat-32, if convolutions may use it now."""
    if "conv" not in precision.present_roundings("cuda"):
        return tensor
    return tensor + ((tensor.detach().view(torch.int32) & -8192).view(torch.float32) - tensor).detach()


def test_tensorfloat_loosens_no_quadrature_and_fails_no_check(as_a_gpu):
    def forward(m, x):
        return m.out(rounded_if_allowed(m.conv(x)).relu().flatten(1))

    model = Net(forward, conv=nn.Conv1d(2, 8, 3), out=nn.Linear(24, 3))
    data = [(torch.randn(count, 2, 5), torch.randint(3, (count,))) for count in (12, 3)]
    experiment, before = Experiment(model=model, data=data[0], probes=data[1]), switches("cuda")
    run = experiment.tracked(rtol=1e-4)
    assert run.verify().passed and run.verify().relative_error < 1e-4 and not run.notes
    assert run.verify().audited_steps == 3 and switches("cuda") == before
    account = experiment.reference(reference.midpoints(100))
    assert reference.worst_entry(run.contributions, account.contributions) < 2e-3


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs torch 2.9")
def test_every_way_to_set_the_precision_is_read_and_put_back(as_a_gpu):
    def roundings():
        with own_work(cpu := torch.device("cpu")):
            assert not precision.present_roundings("cuda")
            return [
                precision.Precision.of(cpu).rounding_in_training(torch.float32, kind) for kind in ("matmul", "conv")
            ]

    full, backends = torch.finfo(torch.float32).eps, torch.backends
    for owner, value, expected in [
        (backends, "none", [full, 2**-10]),
        (backends.cudnn.conv, "ieee", [full, full]),
        (backends.cuda.matmul, "tf32", [2**-10, 2**-10]),
    ]:
        usual = owner.fp32_precision
        owner.fp32_precision = value
        try:
            before = switches("cuda")
            assert roundings() == expected and switches("cuda") == before
        finally:
            owner.fp32_precision = usual


def test_a_model_may_use_torchs_older_switches(as_a_gpu):
    def forward(m, x):
        with torch.backends.cudnn.flags(enabled=False, allow_tf32=torch.backends.cuda.matmul.allow_tf32):
            return m.net(x)

    torch.set_float32_matmul_precision("high")
    try:
        assert Experiment(model=Net(forward, net=mlp()).double()).tracked().verify().passed
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_generator_of_cuda_is_never_written_to(monkeypatch):
    class Generator:
        """As in torch's source: a state can be shared, and writing to it reseeds cuDNN's dropout."""

        def __init__(self, device=None, state=None):
            self.state, self.reseeds = state or [0], False

        def set_state(self, state):
            self.state[0], self.reseeds = int(state), True

        def clone_state(self):
            return Generator(state=list(self.state))

        def graphsafe_get_state(self):
            return Generator(state=self.state)

        def graphsafe_set_state(self, other):
            self.state = other.state

    default = Generator(state=(state := [7]))
    monkeypatch.setattr(torch.cuda, "default_generators", [default])
    monkeypatch.setattr(torch, "Generator", Generator)

    with randomness.without_drawing(CUDA):
        default.state[0] += 4
        randomness.set_random_state([torch.get_rng_state(), torch.tensor(3)], CUDA)
        assert default.state[0] == 3
    assert default.state is state and state == [7] and not default.reseeds


@pytest.mark.parametrize(("backends", "device"), [("meta:nccl", "meta"), ("cpu:gloo,meta:nccl", "cpu")])
def test_sums_over_ranks_go_to_a_device_that_has_a_backend(backends, device, monkeypatch):
    def all_reduce(tensor, group):
        raise InterruptedError(tensor.device.type)

    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    with pytest.raises(InterruptedError, match=device):
        Ranks(None, 0, 2).confirm()


@pytest.mark.parametrize("caller", ["tracker", "resample", "search"])
def test_messages_under_nccl_go_through_the_models_device_and_not_the_current_one(caller, monkeypatch):
    used, current = [], [CUDA]

    @contextlib.contextmanager
    def as_current(device):
        current.append(device)
        yield
        current.pop()

    def all_gather_object(*args, **kwargs):
        used.append(current[-1])
        raise InterruptedError

    def to(tensor, device, usual=Tensor.to, **options):
        if getattr(device, "type", device) != "cuda":
            return usual(tensor, device, **options)
        used.append(device)
        return tensor

    class OnSecondGPU(nn.parallel.DistributedDataParallel if caller == "tracker" else nn.Module):
        def __init__(self):
            nn.Module.__init__(self)
            self.module, self.process_group = mlp(), None

        def parameters(self):
            yield SimpleNamespace(device=torch.device("cuda", 1))

    answers = {"is_initialized": True, "get_rank": 1, "get_world_size": 2, "get_backend_config": "cuda:nccl"}
    for name, answer in {**answers, "all_reduce": None}.items():
        monkeypatch.setattr(dist, name, mock.Mock(return_value=answer))
    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    monkeypatch.setattr(torch.cuda, "device", as_current)
    monkeypatch.setattr(Tensor, "to", to)
    monkeypatch.setattr("lpk.bounds._resample.SampledRun.of", lambda run, number: None)
    model, data = OnSecondGPU(), CASES["mlp"].data(4)
    with pytest.raises(InterruptedError):
        if caller == "tracker":
            unwrap(model, sgd(model.module.parameters()), False)[2].gather(0)
        elif caller == "resample":
            lpk.bounds.resample(model, lambda *_: None, data, data, sets=2, progress=False)
        else:
            lpk.nas.search({"one": OnSecondGPU}, cross_entropy, DataLoader(data), optimizer=sgd, progress=False)
    assert used == [torch.device("cuda", 1)] * 2


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kernel", ["_cudnn_rnn", "miopen_rnn", "_lstm_mps"])
def test_the_graph_proves_the_rows_of_a_gpus_recurrent_layer(kernel, batch_first):
    """The nodes are torch's own, around a kernel that gives only shapes. All axes have one length."""
    x, h, c = (torch.zeros(3, 3, 3, requires_grad=True).clone() for _ in range(3))
    weights, common = [torch.zeros(3, 3, requires_grad=True).clone()], (3, batch_first, 0.0, True, False)
    arguments = {
        "_cudnn_rnn": (x, weights, 4, None, h, c, 2, 3, 0, *common, [], None),
        "miopen_rnn": (x, weights, 4, h, c, 2, 3, *common, [], None),
        "_lstm_mps": (x, [h, c], weights, True, 3, 0.0, True, False, batch_first),
    }

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket is not getattr(torch.ops.aten, kernel):
                return function(*args, **(kwargs or {}))
            return tuple(torch.zeros(3, 3, 3) for _ in function._schema.returns)

    with Shapes():
        node = getattr(torch, kernel)(*arguments[kernel])[0].grad_fn
    of_data = 9 if batch_first else 3
    for output, own in enumerate([of_data, 3, 3]):
        for stride in (9, 3, 1):
            found = Graph([node]).strides({(node, output): stride}, 3)
            expected = [of_data, 3, 3, None] if stride == own else [None] * 4
            assert [found[tensor.grad_fn, 0] for tensor in (x, h, c, *weights)] == expected


class Device(TorchDispatchMode):
    """Stands for one: whatever is computed from the given tensors is on it, until it is read."""

    def __init__(self, tensors):
        super().__init__()
        self.storages = weakref.WeakSet(tensor.untyped_storage() for tensor in tensors)
        self.reads, self.dtypes, self.reading = 0, set(), False

    def has(self, value):
        return isinstance(value, Tensor) and value.untyped_storage() in self.storages

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not self.reading and any(map(self.has, tree_leaves((args, kwargs)))):
            self.reads += isinstance(result, bool | int | float)
            for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
                self.storages.add(tensor.untyped_storage())
                self.dtypes.add(tensor.dtype)
        return result


class Transfers(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (Tensor.cpu, Tensor.tolist, Tensor.numpy) and self.device.has(args[0]):
            self.device.reads, self.device.reading = self.device.reads + 1, True
            args, self.device.reading = (args[0].clone(), *args[1:]), False
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("case", "optimizer", "probes", "reads"),
    [("conv2d", sgd, False, 2), ("tied", momentum, False, 2), ("mlp", sgd, True, 7), ("mlp", momentum, True, 6)],
)
def test_a_steady_step_reads_little_and_puts_no_float64_on_the_device(case, optimizer, probes, reads, monkeypatch):
    if probes:  # on the CPU, a transfer is no operation that their tape could hold
        monkeypatch.setattr("lpk._tapes.passes.TapedPasses.run", lambda self, key, passes, *_: passes())
    model, (x, y) = CASES[case].build(), CASES[case].data(4)
    batch, optimizer = (x.float() if x.is_floating_point() else x, y), optimizer(model.parameters())
    device = Device([*model.parameters()])
    with device, Transfers(device), lpk.Tracker(model, optimizer, cross_entropy, batch if probes else None) as tracker:
        for _ in range(9):  # by then, each tape has been checked
            device.reads = 0
            tracker.observe(batch, range(4))
            optimizer.zero_grad()
            (0.1 * cross_entropy(model, batch).mean()).backward()
            optimizer.step()
        assert device.reads == reads
    assert torch.float64 not in device.dtypes
