"""SyncBatchNorm on two gloo ranks, against BatchNorm on the joined batch. torch has its kernels only for GPUs."""

import copy
import warnings

import pytest
import torch
from torch import nn

import lpk
from tests import reference
from tests.models import Net, Scale, cross_entropy, floats
from tests.processes import on_two_ranks


def statistics(x, eps):
    return x.mean(0), (x.var(0, correction=0) + eps).rsqrt()


def joined_statistics(x, means, inverses, running_mean, running_var, momentum, eps, counts):
    shares, total = (counts / counts.sum())[:, None], counts.sum()
    mean = (shares * means).sum(0)
    variance = (shares * (inverses**-2 - eps + (means - mean) ** 2)).sum(0)
    running_mean.lerp_(mean, momentum), running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def normalized(x, weight, bias, mean, inverse, eps):
    return (x - mean) * inverse if weight is None else (x - mean) * inverse * weight + bias


def sums(grad, x, mean, inverse, *_):
    return grad.sum(0), (along := (grad * (x - mean)).sum(0)), along * inverse, grad.sum(0)


def input_gradient(grad, x, mean, inverse, weight, total, along, counts):
    centred = grad - (total + (x - mean) * inverse**2 * along) / counts.sum()
    return centred * inverse * (1 if weight is None else weight)


KERNELS = {
    "batch_norm_stats": statistics,
    "batch_norm_gather_stats_with_counts": joined_statistics,
    "batch_norm_elemt": normalized,
    "batch_norm_backward_reduce": sums,
    "batch_norm_backward_elemt": input_gradient,
}


def sorts_after_its_norms(m, x):
    """The sorting takes a second pass, which the rank with a single sample does not make."""
    x = m.plain(m.norm(m.first(x)).relu_() + 0.1 * x).tanh()
    order = x[:, 0].argsort()
    return m.out(x[order])[order.argsort()]


def tracked(model, wrapper, batch, ids, probes, steps=2, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with lpk.Tracker(wrapper, optimizer, cross_entropy, probes, quadrature="trapezoid", **options) as tracker:
        for _ in range(steps):
            tracker.observe(own := reference.take(batch, ids), ids)
            optimizer.zero_grad()
            (cross_entropy(wrapper, own).sum() * (1 if wrapper is model else 2) / 5).backward()
            optimizer.step()
    return tracker


def work(rank, folder):
    torch.manual_seed(0)
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in KERNELS.items():
        library.impl(name, kernel, "CPU")
    torch._C._get_privateuse1_backend_name = lambda: "cpu"  # so that the module takes the CPU for an accelerator
    torch.cpu.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None
    warnings.simplefilter("error", UserWarning)

    def on_ranks(model, **options):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
        wrapper = nn.parallel.DistributedDataParallel(model)
        return model, tracked(model, wrapper, batch, [[0, 1, 2, 3], [4]][rank], probes, **options)

    def assert_trained_alike(model, other):
        assert reference.worst_entry(reference.flat(model.parameters()), reference.flat(other.parameters())) < 1e-9

    norms = {"norm": nn.BatchNorm1d(4), "plain": nn.BatchNorm1d(4, affine=False)}
    model = Net(sorts_after_its_norms, first=nn.Linear(4, 4, bias=False), out=nn.Linear(4, 3), **norms).double()
    batch, probes, alone = floats(4)(5), floats(4)(3), copy.deepcopy(model)
    expected, (trained, tracker) = tracked(alone, alone, batch, range(5), probes).result(), on_ranks(model)
    assert_trained_alike(trained, alone)
    run = tracker.result()
    assert reference.worst_entry(run.contributions, expected.contributions) < 1e-9 and not run.unattributed.any()
    assert set(tracker.parameter_paths().values()) == {"fast"} and run.verify().audited_steps == 2

    scaled = Net(lambda m, x: m.net(Scale.apply(x, m.scale)), net=model, scale=torch.ones(4)).double()
    with pytest.warns(UserWarning, match="in front of a SyncBatchNorm"):
        trained, _ = on_ranks(scaled)
    tracked(scaled, scaled, batch, range(5), probes)
    assert_trained_alike(trained, scaled)

    with pytest.raises(lpk.LPKError, match="SyncBatchNorm takes its"):
        on_ranks(model, steps=1, record=folder / "run", record_as="batches")


def test_sync_batch_norm_is_credited_as_batch_norm_is_and_sends_nothing_from_lpks_passes(tmp_path):
    on_two_ranks(work, tmp_path)
