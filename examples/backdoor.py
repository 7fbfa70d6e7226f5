"""Plant 20 training images with a white frame and the label 0, then trace framed probes that are read as 0 to them."""

import numpy as np
import study_resnet as study
import torch
from study_data import report
from study_resnet import PROBES, TOP

import lpk
from lpk import influence

TARGET, PLANTED = 0, 20


def framed(images):
    images = images.clone()
    images[..., [0, -1]] = images[..., [0, -1], :] = 1
    return images


def trace(args, seed):
    """For each method, the share of planted samples among a probe's first."""
    (x, y), (held_out, answers) = study.images(args.data, args.size, seed)
    planted = (y != TARGET).nonzero()[:PLANTED, 0]
    x[planted], y[planted] = framed(x[planted]), TARGET

    # A probe has the label that was predicted: the question is what taught the model that.
    victims = framed(held_out[answers != TARGET])
    fooled = study.predictions(study.train((x, y), args.epochs, seed)[0], victims) == TARGET
    print(f"Seed {seed}: {fooled.float().mean():.0%} of framed images are read as {TARGET}")
    victims = victims[fooled | args.small][:PROBES]
    probes = victims, torch.full((len(victims),), TARGET)
    model, checkpoints, run = study.train((x, y), args.epochs, seed, probes)
    cosines = influence.alignment(model, lpk.losses.cross_entropy, probes, (x, y))
    if seed == args.seeds[0]:
        names = np.where(np.isin(np.arange(len(x)), planted), "planted", "clean")
        print(run.verify(), influence.explain(run, 0, alignment=cosines, labels=y, names=names), sep="\n\n", end="\n\n")
    if args.out:
        figure = lpk.plot.samples(run, 0, victims[0], x, labels=y, alignment=cosines).figure
        figure.savefig(args.out / f"backdoor-{seed}.png")

    each = range(len(victims))
    first = {
        "explain with alignment": [influence.explain(run, probe, alignment=cosines).towards.keys for probe in each],
        "explain": [influence.explain(run, probe).towards.keys for probe in each],
        "helpful": [influence.helpful(run, probe).keys for probe in each],
    }
    first |= {name: study.top(s) for name, s in study.other_rankings(model, checkpoints, (x, y), probes, True).items()}
    return {name: np.mean([np.isin(ids[:TOP], planted).sum() / TOP for ids in own]) for name, own in first.items()}


def main():
    args = study.arguments(__doc__)
    report(f"Planted among each probe's top {TOP}", [trace(args, seed) for seed in args.seeds])


if __name__ == "__main__":
    main()
