"""Use the loss path kernel as the kernel of an SVM.

The kernel is made of gradients of the loss, so it sees each probe's label. An SVM that is given test probes with
their true labels has been told the answer. The honest use tries every test image with every label, and keeps the
label whose probe the SVM places most firmly in that class.
"""

import argparse
from pathlib import Path

import numpy as np
import study_data
import torch
from sklearn.svm import SVC
from torch import nn

import lpk
from lpk.losses import cross_entropy

DIGITS = [3, 5, 8]


def load(path, size):
    x, y = study_data.images(path)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(y, DIGITS)))[:size]
    return torch.tensor(x[rows] / x.max()).float().flatten(1), torch.tensor(np.searchsorted(DIGITS, y[rows]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer samples")
    parser.add_argument("--data", help="an .npz file with x_train and y_train; by default scikit-learn's digits")
    parser.add_argument("--out", type=Path, help="directory for the figure; without it, none is written")
    args = parser.parse_args()

    torch.manual_seed(0)
    (x, x_test), (y, y_test) = (values.chunk(2) for values in load(args.data, 160 if args.small else 1000))
    n, tests, classes = len(x), len(x_test), len(DIGITS)
    probes = (
        torch.cat([x, x_test.repeat_interleave(classes, 0)]),
        torch.cat([y, torch.arange(classes).repeat(tests)]),
    )
    model = nn.Sequential(nn.Linear(x.shape[1], 64), nn.Tanh(), nn.Linear(64, classes))
    run = lpk.gradient_flow(model, cross_entropy, (x, y), probes, times=[0, 20])
    print(run.verify())

    lengths = run.kernel.diagonal().sqrt()
    kernel = run.kernel / lengths / lengths[:, None]
    svm = SVC(kernel="precomputed", break_ties=True).fit(kernel[:n, :n], y)
    scores = torch.tensor(svm.decision_function(kernel[n:, :n])).view(tests, classes, classes)  # image, label, class
    predictions = {
        "the network": model(x_test).argmax(1),
        "SVM on pixels, Gaussian kernel": torch.tensor(SVC().fit(x, y).predict(x_test)),
        "SVM on run.kernel, every label tried": scores.diagonal(dim1=1, dim2=2).argmax(1),
        "SVM on run.kernel, told the true label": scores[torch.arange(tests), y_test].argmax(1),
    }
    print(f"Accuracy on {tests} test images of the digits {DIGITS}, after training on {n}")
    for name, predicted in predictions.items():
        print(f"  {name:<40}{(predicted == y_test).float().mean():7.1%}")
    wrong = (y_test + 1) % classes
    repeated = (scores[torch.arange(tests), wrong].argmax(1) == wrong).float().mean()
    print(f"Told a false label, the SVM repeats it for {repeated:.1%} of the images")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        lpk.plot.kernel(run, np.array(DIGITS)[probes[1]]).figure.savefig(args.out / "kernel_svm.png")


if __name__ == "__main__":
    main()
