"""What only a GPU does, as far as it can be forced or imitated on the CPU."""

import weakref

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lpk
from lpk._isolation import randomness
from lpk._isolation.own_work import own_work
from lpk._ranks import Ranks
from lpk._torch import precision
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
def test_a_steady_step_reads_little_and_puts_no_float64_on_the_device(case, optimizer, probes, reads):
    model, (x, y) = CASES[case].build(), CASES[case].data(4)
    batch, optimizer = (x.float() if x.is_floating_point() else x, y), optimizer(model.parameters())
    device = Device([*model.parameters()])
    with device, Transfers(device), lpk.Tracker(model, optimizer, cross_entropy, batch if probes else None) as tracker:
        for _ in range(5):
            device.reads = 0
            tracker.observe(batch, range(4))
            optimizer.zero_grad()
            (0.1 * cross_entropy(model, batch).mean()).backward()
            optimizer.step()
        assert device.reads == reads
    assert torch.float64 not in device.dtypes


def test_a_flow_keeps_float64_off_a_device_that_has_none(monkeypatch):
    model, batch = mlp(), (torch.randn(6, 4), torch.randint(3, (6,)))
    monkeypatch.setattr("lpk._flow.field._WITHOUT_FLOAT64", ("cpu",))
    device = Device([*model.parameters()])
    with device, Transfers(device):
        assert lpk.gradient_flow(model, cross_entropy, batch, times=[0, 0.1], progress=False).verify().passed
    assert torch.float64 not in device.dtypes
