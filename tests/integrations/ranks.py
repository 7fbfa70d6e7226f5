"""What each of two ranks runs for test_ranks.py. It saves its runs in the folder given."""

import contextlib
import io

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lpk
from tests.integrations.lightning_program import callback, program
from tests.models import CASES, cross_entropy

# Two epochs, unless six are needed for the momentum window to turn over or for a recording to pass a checkpoint.
SCENARIOS = {
    "sgd": {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "probes": 3},
    "adam_shared_probes": {"optimizer": lambda p: torch.optim.Adam(p, 0.02, (0.3, 0.99)), "probes": 64, "epochs": 6},
    "clamp_and_penalty": {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "probes": 3, "clamp": True},
    "batch_norm": {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "probes": 3, "case": "batch_norm", "epochs": 6},
    "tokens": {"optimizer": lambda p: torch.optim.Adam(p, 0.02), "probes": 3, "case": "in_place"},
}


def penalty(model):
    return 0.01 * sum(parameter.square().sum() for parameter in model.parameters())


def problem(name):
    torch.manual_seed(0)
    case = CASES[SCENARIOS[name].get("case", "mlp")]
    return case.model(), TensorDataset(*case.data(11)), case.data(SCENARIOS[name]["probes"])


def train(name, model, loader, probes, **options):
    """Halfway, a new tracker takes over from the first one's state."""
    scenario, state = SCENARIOS[name], None
    optimizer, clamp = scenario["optimizer"](model.parameters()), scenario.get("clamp")
    options["tokens"] = name == "tokens"
    half = scenario.get("epochs", 2) // 2
    for epochs in (range(half), range(half, 2 * half)):
        with lpk.Tracker(model, optimizer, cross_entropy, probes, penalty=clamp and penalty, **options) as tracker:
            if state:
                tracker.load_state_dict(torch.load(io.BytesIO(state.getvalue()), weights_only=True))
            for epoch in epochs:
                loader.sampler.set_epoch(epoch)
                for batch in tracker.watch(loader):
                    optimizer.zero_grad()
                    (cross_entropy(model, batch).mean() + (penalty(model) if clamp else 0)).backward()
                    if clamp:
                        torch.nn.utils.clip_grad_value_(model.parameters(), 0.05)
                    optimizer.step()
        torch.save(tracker.state_dict(), state := io.BytesIO())
    return tracker.result()


def fail_on_one_rank(name, rank):
    """In the third step, a probe pass on rank 1 runs out of memory."""
    model, dataset, probes = problem(name)
    wrapper, optimizer = DistributedDataParallel(model), SCENARIOS[name]["optimizer"](model.parameters())

    def loss_fn(model, batch):
        if rank == 1 and step == 3 and len(batch[0]) > 2:
            raise MemoryError
        return cross_entropy(model, batch)

    loader, step = DataLoader(dataset, 2, sampler=DistributedSampler(dataset)), 0
    with lpk.Tracker(wrapper, optimizer, loss_fn, probes) as tracker, pytest.warns(UserWarning) as caught:
        for batch in (batch for _ in range(2) for batch in tracker.watch(loader)):
            step += 1
            optimizer.zero_grad()
            cross_entropy(wrapper, batch).mean().backward()
            optimizer.step()
    run = tracker.result()
    assert step == 6 and len(caught) == 1 and "At step 3, lpk ran out of memory" in run.stopped
    assert run.times_seen.sum() == 8 and run.verify().relative_error < 1e-2


def main(rank, folder):
    for name in SCENARIOS:
        model, dataset, probes = problem(name)
        loader = DataLoader(dataset, 2, sampler=DistributedSampler(dataset))  # pads 11 samples to 12
        run = train(name, DistributedDataParallel(model), loader, probes, record=folder / name, if_recorded="resume")
        run.save(folder / f"{name}-{rank}")
    for name in ("sgd", "adam_shared_probes"):
        fail_on_one_rank(name, rank)

    model, dataset, probes = problem("batch_norm")
    loader, light = DataLoader(dataset, 2, sampler=DistributedSampler(dataset)), folder / "batches"
    train(
        "batch_norm",
        DistributedDataParallel(model),
        loader,
        probes,
        record=light,
        record_as="batches",
        if_recorded="resume",
    )
    if rank == 0:
        torch.save(model.state_dict(), folder / "trained")

    wrapper = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(lpk.LPKError, match="different probes"):
        lpk.Tracker(wrapper, optimizer, cross_entropy, dataset[rank : rank + 2])
    with lpk.Tracker(model, optimizer, cross_entropy) as tracker, pytest.raises(lpk.LPKError, match="Pass the Dist"):
        for batch in tracker.watch(loader):
            cross_entropy(wrapper, batch).mean().backward()
            optimizer.step()
    fully_shard(model)
    with pytest.raises(lpk.LPKError, match="FSDP splits"):
        lpk.Tracker(model, optimizer, cross_entropy)

    _, Module, data, trainer = program()
    (first := trainer(tracking := callback(memory_budget=12_000), strategy="ddp", devices=2)).fit(
        module := Module(), data
    )
    if rank == 0:
        tracking.result().save(folder / "lightning")
    torch.save(list(module.windows.values()), folder / f"windows-{rank}")

    first.save_checkpoint(checkpoint := folder / "last.ckpt")
    for is_whole in (True, False):  # and then the file of rank 1 is lost
        resuming = trainer(resumed := callback(memory_budget=12_000), strategy="ddp", devices=2, max_epochs=4)
        with contextlib.nullcontext() if is_whole else pytest.warns(UserWarning, match="goes on without"):
            resuming.fit(Module(), data, ckpt_path=checkpoint, weights_only=True)
        assert resumed.result().verify().passed and resumed.result().other["earlier_momentum"].any() != is_whole
        if is_whole and rank == 1:
            next((folder / "last.ckpt.lpk").glob("1-*")).unlink()
