"""Label 45% of the 4s as 9 and of the 3s as 5, trace the mistakes that follow, drop what is found, and train again."""

import numpy as np
import study_resnet as study
import torch
from sklearn.metrics import roc_auc_score
from study_data import report
from study_resnet import PROBES, TOP, predictions, top

import lpk
from lpk import influence

MISTAKEN_FOR = torch.tensor([0, 1, 2, 5, 9, 5, 6, 7, 8, 9])


def trace(args, seed):
    """For each method: its share of culprits, the accuracy after dropping its first samples, and an AUROC."""
    (x, truth), (held_out, answers) = study.images(args.data, args.size, seed)
    y = torch.where(torch.rand(len(x)) < 0.45, MISTAKEN_FOR[truth], truth)

    def accuracy_without(ids):
        kept = np.setdiff1d(np.arange(len(x)), ids)
        model = study.train((x[kept], y[kept]), args.epochs, seed)[0]
        return float((predictions(model, held_out) == answers).float().mean())

    # The mistakes are known only after training, so it is done twice. Tracker(record=...) would save that.
    read_as = predictions(study.train((x, y), args.epochs, seed)[0], held_out)
    misread = (read_as != answers) & (args.small | (read_as == MISTAKEN_FOR[answers]))
    probes = held_out[misread][:PROBES], answers[misread][:PROBES]
    model, checkpoints, run = study.train((x, y), args.epochs, seed, probes)
    cosines = influence.alignment(model, lpk.losses.cross_entropy, probes, (x, y))
    if seed == args.seeds[0]:
        print(run.verify(), influence.explain(run, 0, labels=y), sep="\n\n", end="\n\n")
    if args.out:
        lpk.plot.samples(run, 0, probes[0][0], x, labels=y).figure.savefig(args.out / f"wrong-prediction-{seed}.png")

    others = study.other_rankings(model, checkpoints, (x, y), probes, towards=False)
    rankings = {
        "explain": lambda probe, count: influence.explain(run, probe).against.keys[:count],
        "explain with alignment": lambda probe, count: influence.explain(run, probe, alignment=cosines).against.keys[
            :count
        ],
        "harmful": lambda probe, count: influence.harmful(run, probe, count=count).keys,
    }
    for name, scores in others.items():
        rankings[name] = lambda probe, count, s=scores: top(s.mean(0) if probe is None else s[probe], count)
    culprits = [(y != truth) & (truth == answer) for answer in probes[1]]
    shares = {
        name: np.mean([float(own[rank(probe, TOP)].sum()) / TOP for probe, own in enumerate(culprits)])
        for name, rank in rankings.items()
    }
    accuracies = {name: accuracy_without(rank(None, len(x) // 10)) for name, rank in rankings.items()}
    accuracies |= {
        "nothing dropped": accuracy_without([]),
        "all wrong labels dropped": accuracy_without((y != truth).nonzero()),
    }
    detectors = {"label_errors": influence.label_errors(run), "final loss": others["final loss"][0]}
    return shares, accuracies, {name: roc_auc_score(y != truth, scores) for name, scores in detectors.items()}


def main():
    args = study.arguments(__doc__)
    shares, accuracies, aurocs = zip(*(trace(args, seed) for seed in args.seeds), strict=True)
    report(f"Culprits among each probe's top {TOP}", shares)
    report("Held-out accuracy after dropping the top tenth for the probes' mean", accuracies)
    report("AUROC for the wrong labels, without probes", aurocs)


if __name__ == "__main__":
    main()
