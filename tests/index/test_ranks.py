"""Two ranks train under FSDP2 and build one index from what that saved."""

import runpy
import shlex
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lpk
from lpk._index import filling
from tests.index.problems import SMALL_BUDGET, Problem, assert_within_float16
from tests.models import Case, cross_entropy, floats, head
from tests.processes import on_two_ranks


def problem():
    torch.manual_seed(0)
    return Problem.of(Case(lambda: head(torch.nn.Linear(50, 40), width=40), floats(50)), samples=40)


def convert(refusal):
    """Run the command that the refusal gives."""
    python, flag, module, *arguments = shlex.split(str(refusal).rpartition("pass the files: ")[2])
    assert (python, flag) == ("python", "-m")
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")
    return arguments[-1]


def on_a_rank(rank, folder):
    own, sharded = problem(), problem().model
    fully_shard(sharded)
    optimizer = torch.optim.Adam(sharded.parameters(), 0.05)
    for step in (0, 1):
        optimizer.zero_grad(), cross_entropy(sharded, own.train).mean().backward(), optimizer.step()
        state = dict(zip(("model", "optim"), get_state_dict(sharded, optimizer), strict=True))
        dcp.save({"app": state}, checkpoint_id=folder / "my run" / f"step-{step}")
        own.states[step] = get_model_state_dict(sharded, options=StateDictOptions(full_state_dict=True))
    with pytest.raises(lpk.LPKError, match="FSDP splits.*build_index"):
        own.index(model=sharded)
    with pytest.raises(lpk.LPKError, match="only one rank's part"):
        own.index(checkpoints=[state])
    with pytest.raises(lpk.LPKError, match="is a pickle") as refusal:
        own.index(checkpoints=[folder / "my run" / f"step-{rank}"])
    assert convert(refusal.value).endswith(f"step-{rank}.pt")
    torch.save(own.states, folder / f"states-{rank}")

    dataset, wrapped = TensorDataset(*own.train), DistributedDataParallel(own.model)
    loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset))
    options = {"checkpoints": folder / "my run", "folder": folder / "index", "memory_budget": SMALL_BUDGET}
    dist.barrier()
    with mock.patch.object(filling, "_shard", wraps=filling._shard) as building:
        index = own.index(model=wrapped, train=loader, **options)
    assert [call.args[0].start for call in building.call_args_list] == [[0, 24], [12, 36]][rank]
    index.query(own.probes, by="removal").save(folder / f"scores-{rank}")


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot run FSDP2 on the CPU")
def test_each_rank_builds_its_own_shards_and_one_process_opens_them(tmp_path):
    on_two_ranks(on_a_rank, tmp_path)
    own = problem()
    own.states = torch.load(tmp_path / "states-0")
    opened = own.index(checkpoints=tmp_path / "my run", folder=tmp_path / "index")
    assert_within_float16(opened.query(own.probes).values, own.alignment())
    for rank in (0, 1):
        assert_within_float16(
            lpk.load(tmp_path / f"scores-{rank}").values, own.index().query(own.probes, by="removal").values
        )
