"""How good an index's answers are: against retraining, for planted culprits, and in cleaning a noisy training set."""

import contextlib
import copy
import importlib.util
import io
import tempfile
import time
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from removal import DATTRI, by_kronfluence, margin, split, subsets
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score
from workloads import cosine_momentum, images, run_parts, workload

import lpk
from lpk import influence
from lpk.losses import cross_entropy

CHECKPOINTS, SEEDS, TOP = 4, (0, 1, 2), 10
MISTAKEN_FOR = torch.tensor([0, 1, 2, 5, 9, 5, 6, 7, 8, 9])


def train(build, make_optimizer, data, epochs, seed):
    """The model in eval mode, and its weights after each quarter of the training."""
    torch.manual_seed(seed)
    model, checkpoints = build(), []
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(data[1])).split(64)]
    optimizer = make_optimizer(len(batches))(model.parameters())
    for quarter in np.array_split(np.arange(len(batches)), CHECKPOINTS):
        for rows in (batches[step] for step in quarter):
            optimizer.zero_grad()
            cross_entropy(model, (data[0][rows], data[1][rows])).mean().backward()
            optimizer.step()
        checkpoints.append(copy.deepcopy(model.state_dict()))
    return model.eval(), checkpoints


def shortfall(model, batch):
    return -margin(model, batch)


def by_index(model, checkpoints, data, probes, width=16384):
    index = lpk.build_index(model, cross_entropy, data, checkpoints=checkpoints, width=width, progress=False)
    return index.query(probes, by="removal", measure=shortfall).values


def by_trak(model, checkpoints, data, probes, dimensions):
    """With its projection for the CPU, and otherwise its defaults."""
    from trak import TRAKer

    def batches(samples):
        return zip(*(part.split(250) for part in samples), strict=True)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        options = {"save_dir": folder, "device": "cpu", "proj_dim": dimensions, "use_half_precision": False}
        method = TRAKer(copy.deepcopy(model), "image_classification", len(data[1]), logging_level=40, **options)
        for number, checkpoint in enumerate(checkpoints):
            method.load_checkpoint(checkpoint, number)
            for batch in batches(data):
                method.featurize(batch, num_samples=len(batch[1]))
        method.finalize_features()
        for number, checkpoint in enumerate(checkpoints):
            method.start_scoring_checkpoint("probes", checkpoint, number, len(probes[1]))
            for batch in batches(probes):
                method.score(batch, num_samples=len(batch[1]))
        return torch.tensor(np.array(method.finalize_scores("probes"))).T.double()


def retraining(path):
    """dattri's setting: each subset is half of the samples, and is trained on alone, from new weights."""
    setting = DATTRI
    data, probes = split(path, setting.samples, 100)
    model, checkpoints = train(setting.build, lambda _: setting.optimizer, data, setting.epochs, 0)
    methods = {"index": by_index, "index, width 4,096": partial(by_index, width=4096)}
    methods["index, last checkpoint"] = lambda model, checkpoints, *rest: by_index(model, checkpoints[-1:], *rest)
    if importlib.util.find_spec("kronfluence"):
        methods["kronfluence"] = lambda model, _, *rest: -by_kronfluence(model, *rest)
    if importlib.util.find_spec("trak"):
        methods |= {f"TRAK, {size} dimensions": partial(by_trak, dimensions=size) for size in (512, 2048)}
    removed = subsets(len(data[1]), 0.5, 50)
    models = (setting.train([part[~own] for part in data], seed=seed) for seed, own in enumerate(removed, 1))
    shortfalls = torch.stack([shortfall(model, probes).detach() for model in models]).numpy()

    def correlation(predicted, rows):
        return np.mean([spearmanr(*pair).statistic for pair in zip(predicted[rows].T, shortfalls[rows].T, strict=True)])

    print("Rank correlation with retraining on new seeds, its standard error over subsets, and the least seconds")
    for name, method in methods.items():
        seconds = []
        while len(seconds) < 3 and sum(seconds) < 30:
            start, helps = time.perf_counter(), method(model, checkpoints, data, probes)
            seconds.append(time.perf_counter() - start)
        predicted = (removed.double() @ helps.T).numpy()
        error = np.std([correlation(predicted, rows) for rows in np.random.default_rng(0).integers(50, size=(50, 50))])
        print(f"  {name:<28}{correlation(predicted, slice(None)):6.3f} ± {error:.3f}{min(seconds):8.1f}", flush=True)


def small_images(path, seed, *sizes):
    """Sets of these sizes at 14 x 14, with no image in two. They are smaller if the data is."""
    x, y = images(path)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    sizes = [size * min(len(y), sum(sizes)) // sum(sizes) for size in sizes]
    return [(F.adaptive_avg_pool2d(x[rows], 14), y[rows]) for rows in order[: sum(sizes)].split(sizes)]


def train_resnet(data, seed, epochs=6):
    def build():
        with torch.random.fork_rng():
            model = workload("resnet").model
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
        return model

    return train(build, cosine_momentum, data, epochs, seed)


def predictions(model, x):
    with torch.no_grad():
        return model(x).argmax(1)


def framed(x):
    x = x.clone()
    x[..., [0, -1]] = x[..., [0, -1], :] = 1
    return x


def striped(x):
    return torch.maximum(x, 0.3 * (torch.arange(14) % 2)[:, None])


def wrong_labels(x, truth, held_out, seed):
    """45% of the 3s are labelled 5, and of the 4s 9. Culprits work against a misread probe's true label."""
    y = torch.where(torch.rand(len(x)) < 0.45, MISTAKEN_FOR[truth], truth)
    model, checkpoints = train_resnet((x, y), seed)
    read_as, answers = predictions(model, held_out[0]), held_out[1]
    probes = [part[(read_as != answers) & (read_as == MISTAKEN_FOR[answers])][:16] for part in held_out]
    return model, checkpoints, (x, y), probes, -1, (y != truth) & (truth == probes[1][:, None])


def marked(x, y, held_out, seed, mark, culprits):
    """The `culprits` get a `mark` and the label 0. Probes are marked images of other classes that are read as 0."""
    x, y = torch.where(culprits[:, None, None, None], mark(x), x), y.masked_fill(culprits, 0)
    model, checkpoints = train_resnet((x, y), seed)
    victims = mark(held_out[0][held_out[1] != 0])
    victims = victims[predictions(model, victims) == 0][:16]
    return model, checkpoints, (x, y), (victims, y.new_zeros(len(victims))), 1, culprits.expand(len(victims), -1)


def backdoor(x, y, held_out, seed):
    return marked(x, y, held_out, seed, framed, (y != 0) & ((y != 0).cumsum(0) <= 20))


def background(x, y, held_out, seed):
    return marked(x, y, held_out, seed, striped, (y == 0) & (torch.rand(len(y)) < 1 / 3))


def culprits(path):
    print(f"Culprits in the top {TOP}, for each seed")
    for plant in (wrong_labels, backdoor, background):
        found = {"alignment": [], "removal": []}
        for seed in SEEDS:
            torch.manual_seed(seed)
            data, held_out = small_images(path, seed, 3000, 3000)
            model, checkpoints, data, probes, sign, guilty = plant(*data, held_out, seed)
            if not len(guilty):
                continue
            index = lpk.build_index(model, cross_entropy, data, checkpoints=checkpoints, progress=False)
            for by, shares in found.items():
                first = (sign * index.query(probes, by=by).values).topk(TOP).indices
                shares.append(float(guilty.gather(1, first).float().mean()))
        for by, shares in found.items():
            print(f"  {plant.__name__:<14}{by:<11}{np.mean(shares):.2f}  {np.round(shares, 2)}", flush=True)


def cleaning(path):
    """A fifth of the labels are wrong, at random or as above. Each choice is trained on with three new seeds."""
    for noise in ("random", "systematic"):
        torch.manual_seed(0)
        (x, truth), probes, test = small_images(path, 0, 4000, 300, 5000)
        if noise == "random":
            y = torch.where(torch.rand(len(x)) < 0.2, (truth + torch.randint(1, 10, truth.shape)) % 10, truth)
        else:
            y = torch.where(torch.rand(len(x)) < 0.45, MISTAKEN_FOR[truth], truth)
        model, checkpoints = train_resnet((x, y), 0, 12)
        index = lpk.build_index(model, cross_entropy, (x, y), checkpoints=checkpoints, progress=False)
        harms = {
            by: -index.query(probes, by=by, probe_groups=0 * probes[1]).values[0] for by in ("removal", "alignment")
        }
        harms |= {"label_errors": influence.label_errors(index), "final loss": cross_entropy(model, (x, y)).detach()}
        harms |= {"at random": torch.rand(len(x)), "nothing": None}
        print(f"{noise}, {(y != truth).float().mean():.0%} wrong. Without a tenth: accuracy, loss, its wrong, AUROC")
        for name, harm in harms.items():
            dropped = torch.zeros(len(x), dtype=torch.bool)
            dropped[[] if harm is None else harm.topk(len(x) // 10).indices] = True
            models = [train_resnet((x[~dropped], y[~dropped]), seed, 12)[0] for seed in (1, 2, 3)]
            right = [float((predictions(own, test[0]) == test[1]).float().mean()) for own in models]
            loss = np.mean([float(cross_entropy(own, test).detach().mean()) for own in models])
            found = (
                ""
                if harm is None
                else f"{(y != truth)[dropped].float().mean():7.2f}{roc_auc_score(y != truth, harm):7.3f}"
            )
            print(f"  {name:<14}{np.mean(right):.3f} ± {np.std(right, ddof=1):.3f}{loss:8.3f}{found}", flush=True)


if __name__ == "__main__":
    run_parts(__doc__, retraining, culprits, cleaning)
