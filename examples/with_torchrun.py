"""Track DistributedDataParallel training. Run it as: torchrun --nproc-per-node 2 examples/with_torchrun.py"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from training_loop import digits, epochs, loss_fn, network

import lpk


def main():
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:  # started with plain python: one rank
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    (train, probes), model = digits(), DistributedDataParallel(network())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = DataLoader(train, batch_size=32, sampler=DistributedSampler(train))
    with lpk.Tracker(model, optimizer, loss_fn, probes) as tracker:
        for epoch in range(epochs(__doc__)):
            loader.sampler.set_epoch(epoch)
            for batch in tracker.watch(loader):
                optimizer.zero_grad()
                loss_fn(model, batch).mean().backward()
                optimizer.step()
    run = tracker.result()  # every rank calls it, and gets the whole run
    if dist.get_rank() == 0:
        print(run)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
