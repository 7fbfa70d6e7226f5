"""How good an index's answers are: against retraining, and in cleaning a noisy training set."""

import contextlib
import copy
import importlib.util
import io
import tempfile
import time
from functools import partial

import numpy as np
import torch
from removal import DATTRI, by_kronfluence, margin, split, subsets
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score
from workloads import MISTAKEN_FOR, cosine_momentum, fresh_resnet, run_parts, small_images

import lpk
from lpk import influence
from lpk.losses import cross_entropy

CHECKPOINTS = 4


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


def train_resnet(data, seed, epochs):
    return train(fresh_resnet, cosine_momentum, data, epochs, seed)


def predictions(model, x):
    with torch.no_grad():
        return model(x).argmax(1)


def cleaning(path):
    """Wrong labels are a fifth of all, or 45% of two classes. Each choice is trained on with three new seeds."""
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
    run_parts(__doc__, retraining, cleaning)
