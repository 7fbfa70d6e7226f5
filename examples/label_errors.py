"""Flip a tenth of the labels and find them again, early in training and after the network has memorized them.

If Captum is installed, its TracInCP is scored on checkpoints of the same run. Times are process CPU time.
"""

import argparse
import copy
import importlib.util
import time

import study_data
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lpk
from lpk.losses import cross_entropy

LEARNING_RATE, CHECKPOINTS = 0.1, 5


def load(path, size):
    x, y = study_data.images(path)
    return torch.tensor(x[:size] / x.max()).float().flatten(1), torch.tensor(y[:size]).long()


def start(data, seed):
    torch.manual_seed(seed)
    x, y = data.tensors
    model = nn.Sequential(nn.Linear(x.shape[1], 256), nn.ReLU(), nn.Linear(256, int(y.max()) + 1))
    return model, torch.optim.SGD(model.parameters(), LEARNING_RATE), DataLoader(data, 64, shuffle=True)


def train(model, optimizer, loader, epochs):
    """Yields after each epoch its number and the time that training has taken."""
    spent = 0.0
    for epoch in range(1, epochs + 1):
        began = time.process_time()
        for batch in loader:
            optimizer.zero_grad()
            cross_entropy(model, batch).mean().backward()
            optimizer.step()
        spent += time.process_time() - began
        yield epoch, spent


def timed(function, *args):
    began = time.process_time()
    return function(*args), time.process_time() - began


def tracin(model, data, checkpoints, last_layer_only):
    from captum.influence import TracInCP, TracInCPFast

    def restore(network, state):
        network.load_state_dict(state)
        return LEARNING_RATE

    model = copy.deepcopy(model)
    options = {
        "checkpoints_load_func": restore,
        "loss_fn": nn.CrossEntropyLoss(reduction="sum"),
        "batch_size": 32,
    }
    if last_layer_only:
        method = TracInCPFast(model, model[-1], data, checkpoints, **options)
    else:
        method = TracInCP(model, data, checkpoints, sample_wise_grads_per_batch=True, **options)
    return method.self_influence(outer_loop_by_checkpoints=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer samples and epochs")
    parser.add_argument("--data", help="an .npz file with x_train and y_train; by default scikit-learn's digits")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    size, stops = (300, [2, 6]) if args.small else (10_000, [10, 100])

    torch.manual_seed(args.seed)
    x, truth = load(args.data, size)
    classes, flipped = int(truth.max()) + 1, torch.randperm(len(x)) < len(x) // 10
    y = torch.where(flipped, (truth + torch.randint(1, classes, truth.shape)) % classes, truth)
    data = TensorDataset(x, y)

    # Tracking leaves training bit-identical, so this is the same run: it gives the checkpoints and the plain time.
    model, optimizer, loader = start(data, args.seed)
    states, plain = {}, {}
    for epoch, plain[epoch] in train(model, optimizer, loader, stops[-1]):
        states[epoch] = copy.deepcopy(model.state_dict())

    model, optimizer, loader = start(data, args.seed)
    with lpk.Tracker(model, optimizer, cross_entropy) as tracker:
        runs = {
            epoch: (*timed(tracker.result), spent)
            for epoch, spent in train(model, optimizer, tracker.watch(loader), stops[-1])
            if epoch in stops
        }

    for epoch, (run, assembling, tracked) in runs.items():
        model.load_state_dict(states[epoch])
        added = tracked + assembling - plain[epoch]
        with torch.no_grad():
            memorized = (model(x).argmax(1) == y)[flipped].float().mean()
            scores = {"final loss": timed(cross_entropy, model, (x, y))}
        scores["label_errors"] = lpk.influence.label_errors(run), added
        scores["self_influence"] = run.self_influence, added
        if importlib.util.find_spec("captum"):
            checkpoints = [states[epoch * k // CHECKPOINTS] for k in range(1, CHECKPOINTS + 1)]
            scores["TracInCP"] = timed(tracin, model, data, checkpoints, False)
            scores["TracInCPFast"] = timed(tracin, model, data, checkpoints, True)
        print(f"After {epoch} epochs ({plain[epoch]:.1f} s untracked), {memorized:.1%} of flipped labels are fitted")
        for name, (score, seconds) in scores.items():
            print(f"  {name:<16}AUROC {roc_auc_score(flipped, score.detach()):.4f}{seconds:8.2f} s beyond training")


if __name__ == "__main__":
    main()
