"""What audits add to a long run, and what labelling rows costs a graph network."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from workloads import NAMES, images, interleaved, run_parts, sgd, training, workload

import lpk
from lpk._tracking.checks import audit


def with_audits(share, steps):
    """The setting is global, so it is made again at each turn."""
    while True:
        audit.FIRST_STEPS, audit.SHARE_OF_STEPS = 0, share
        try:
            yield next(steps)
        except StopIteration:
            return


def audits(data):
    """An audit is too rare to time in a run, so runs with one at every step and with none are compared."""
    usual = audit.FIRST_STEPS, audit.SHARE_OF_STEPS
    for name in NAMES:
        work, steps = workload(name, data), 200 if name == "mlp" else 30
        seconds, _ = interleaved({share: with_audits(share, training(work, steps, sgd, {})) for share in (0, 1)})
        each = seconds[1] / seconds[0] - 1
        print(f"{name}: an audit costs {each:.2f} tracked steps without probes, or {each * usual[1]:.1%} of a long run")
    audit.FIRST_STEPS, audit.SHARE_OF_STEPS = usual


def graph(image, label):
    """The bright pixels of a digit at half size, each joined to its neighbours."""
    bright = (small := F.avg_pool2d(image, 2)[0]) > 0.2
    places = bright.nonzero().float()
    return torch.cat([places / 14, small[bright][:, None]], 1), (torch.cdist(places, places) < 1.5).nonzero().T, label


def join(graphs):
    nodes, edges, labels = zip(*graphs, strict=True)
    sizes = torch.tensor([len(own) for own in nodes])
    edges = [own + start for own, start in zip(edges, sizes.cumsum(0) - sizes, strict=True)]
    return torch.cat(nodes), torch.cat(edges, 1), torch.repeat_interleave(sizes), torch.stack(labels)


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.out = nn.ModuleList(nn.Linear(width, 128) for width in (3, 128, 128)), nn.Linear(128, 10)

    def forward(self, nodes, edges, owners, count):
        for layer in self.layers:
            nodes = layer(torch.zeros_like(nodes).index_add(0, edges[1], nodes.index_select(0, edges[0])) / 9).relu()
        return self.out(nodes.new_zeros(count, 128).index_add(0, owners, nodes) / 32)


def graph_losses(model, batch):
    return F.cross_entropy(model(*batch[:3], len(batch[3])), batch[3], reduction="none")


def graph_training(graphs, options):
    torch.manual_seed(0)
    optimizer, loader = sgd((model := GraphNetwork()).parameters()), DataLoader(graphs, 128, collate_fn=join)
    yield None
    tracker = None if options is None else lpk.Tracker(model, optimizer, graph_losses, **options)
    for batch in loader if tracker is None else tracker.watch(loader):
        optimizer.zero_grad()
        graph_losses(model, batch).mean().backward()
        optimizer.step()
        yield None
    if tracker is not None:
        tracker.close()
        yield tracker.result()


def graphs(data):
    x, y = images(data)
    probes, train = join(list(map(graph, x[:16], y[:16]))), list(map(graph, x[16:6416], y[16:6416]))
    settings = {"plain": None, "probes=None": {}, "default": {"probes": probes}}
    seconds, runs = interleaved({name: graph_training(train, options) for name, options in settings.items()})
    steps = math.ceil(len(train) / 128)
    print(f"graphs, {steps} steps; a plain step takes {1000 * seconds['plain'] / steps:.0f} ms")
    print(*(f"  {name}: {seconds[name] / seconds['plain']:.2f}x" for name in list(settings)[1:]), sep="\n")
    print(runs["default"].verify())


if __name__ == "__main__":
    run_parts(__doc__, audits, graphs)
