"""What an index costs: building it beside plain training, and its time and memory for up to a million samples."""

import copy
import multiprocessing
import resource
import statistics
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from workloads import cosine_momentum, parser, sample_losses, sgd, training, workload

import lpk
from lpk.losses import cross_entropy

CHECKPOINTS, ROUNDS, MIB = 4, 3, 2**20
SAMPLES = {"mlp": 8192, "cnn": 4096, "gpt": 1024, "resnet": 3000}


def timed(work):
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def print_cost(name, epoch, model, loss_fn, train, checkpoints, probes):
    """`epoch` trains for one plain epoch, and returns its seconds. Builds go to a folder, from files."""
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            plain = epoch()
            options = {"checkpoints": checkpoints, "folder": folder, "progress": False}
            built, index = timed(lambda: lpk.build_index(model, loss_fn, train, **options))  # noqa: B023
            queries = [timed(lambda: index.query(probes, by=by))[0] for by in ("alignment", "removal", "removal")]  # noqa: B023
            rounds.append([plain, built / CHECKPOINTS / plain, *(seconds / plain for seconds in queries)])
    print(
        f"{name:<8}" + "".join(f"{statistics.median(column):12.2f}" for column in zip(*rounds, strict=True)), flush=True
    )


def own_loop(name, args, folder):
    work = workload(name, args.data, args.device)
    work.train = TensorDataset(*work.train[: SAMPLES[name]])
    steps = len(work.train) // work.batch_size
    optimizer = cosine_momentum(steps) if name == "resnet" else sgd
    model = copy.deepcopy(work.model)
    stepping = optimizer(model.parameters())
    for number in range(CHECKPOINTS):
        for batch in work.loader(steps // CHECKPOINTS):
            stepping.zero_grad()
            sample_losses(model, batch).mean().backward()
            stepping.step()
        torch.save(model.state_dict(), f"{folder}/step-{number}.pt")

    def epoch():
        next(steps_left := training(work, steps, optimizer))
        return timed(lambda: list(steps_left))[0] * len(work.train) / (steps * work.batch_size)

    print_cost(name, epoch, model, sample_losses, work.train.tensors, folder, work.probes)


def encoder(args, folder):
    import trainers
    import transformers

    def trainer(**settings):
        settings |= {"output_dir": folder, "use_cpu": args.device == "cpu", "disable_tqdm": True}
        made = trainers.encoder(args.sentences, settings)[0]
        made.remove_callback(transformers.PrinterCallback)
        return made

    trainers.quiet()
    (trained := trainer(num_train_epochs=CHECKPOINTS, save_strategy="epoch")).train()

    def epoch():
        return timed(trainer(num_train_epochs=1, save_strategy="no").train)[0]

    train = trained.get_train_dataloader()
    print_cost("encoder", epoch, trained.model, cross_entropy, train, folder, next(iter(trained.get_eval_dataloader())))


def building(args):
    print(f"In plain epochs, with {CHECKPOINTS} checkpoints")
    print(" " * 8 + "".join(f"{word:>12}" for word in ("epoch, s", "checkpoint", "alignment", "removal", "again")))
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            encoder(args, folder) if name == "encoder" else own_loop(name, args, folder)


class Generated(Dataset):
    """So many random samples, made as they are asked for, so that the data takes no memory."""

    def __init__(self, size):
        self.size, self.table = size, torch.randn(2, 1009, 64, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return self.size

    def __getitems__(self, ids):
        ids = torch.tensor(ids)
        x = self.table[0, ids % 1009] + self.table[1, ids // 1009 % 1009]
        return x, x[:, :10].argmax(1)


def at_scale(size, budget, device):
    """The seconds of each phase, and the memory beyond what the same calls take on 64 samples."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    probes, peaks = (torch.randn(1000, 64), torch.randint(10, (1000,))), []
    for count, asked in ((64, [part[:2] for part in probes]), (size, probes)):
        train = DataLoader(Generated(count), 512, collate_fn=tuple)
        with tempfile.TemporaryDirectory() as folder:
            options = {"folder": folder, "width": 4096, "memory_budget": budget, "progress": False}
            built, index = timed(lambda: lpk.build_index(model, cross_entropy, train, **options))  # noqa: B023
            queries = [timed(lambda: index.query(asked, by=by, top=100))[0] for by in ("alignment", "removal")]  # noqa: B023
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MIB)
    return built, *queries, peaks[1] - peaks[0]


def scale(args):
    print(f"Width 4,096, 1,000 probes, top=100, a budget of {args.budget} MiB")
    print(
        f"{'samples':>10}"
        + "".join(f"{word:>14}" for word in ("build, s", "alignment, s", "removal, s", "memory, MiB"))
    )
    for size in args.sizes:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # so that its peak memory can be read
            figures = pool.apply(at_scale, (size, args.budget * MIB, args.device))
        print(f"{size:10}" + "".join(f"{figure:14.1f}" for figure in figures), flush=True)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", choices=("building", "scale"), default=("building", "scale"))
    arguments.add_argument("--workloads", nargs="+", choices=(*SAMPLES, "encoder"), default=(*SAMPLES, "encoder"))
    arguments.add_argument("--sentences", help='for the encoder: a file of lines "sentence<tab>label", such as SST-2')
    arguments.add_argument("--sizes", type=int, nargs="+", default=(10**5, 10**6))
    arguments.add_argument("--budget", type=int, default=256, help="in MiB")
    options = arguments.parse_args()
    for part in options.parts:
        globals()[part](options)
