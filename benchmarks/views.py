"""Which view of a run finds planted culprits: wrong labels, a backdoor and a shortcut, in images and in text.

Each setting is trained once to find the mistakes, and again, identically, with those as the probes. The text settings
download all-MiniLM-L6-v2, and need --sentences.
"""

import copy
import random
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from workloads import MISTAKEN_FOR, fresh_resnet, parser, small_images

import lpk
from lpk import influence
from lpk._run.figures import details_of
from lpk.losses import cross_entropy

TOP, CHECKPOINTS = 10, 4
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Planted:
    """Training samples, and held-out `victims` that the culprits among them should cause to be misread as `taught`.

    `guilty` has a row for each victim. Wrong labels are sought against the true label, and a shared feature towards
    the one that was taught.
    """

    inputs: list
    labels: torch.Tensor
    victims: list
    truth: torch.Tensor
    taught: torch.Tensor
    guilty: torch.Tensor
    is_shared_feature: bool = True


def marked(inputs, labels, victims, answers, mark, culprits, label):
    """The `culprits` get the `mark` and the `label`. The victims are those of other classes, marked."""
    inputs = [mark(x) if is_culprit else x for x, is_culprit in zip(inputs, culprits, strict=True)]
    victims, truth = [mark(x) for x, y in zip(victims, answers, strict=True) if y != label], answers[answers != label]
    taught, guilty = torch.full_like(truth, label), culprits.expand(len(truth), -1)
    return Planted(inputs, labels.masked_fill(culprits, label), victims, truth, taught, guilty)


def first(mask, count):
    return mask & (mask.cumsum(0) <= count)


class Images:
    """A BatchNorm ResNet on 3,000 images at 14 x 14."""

    epochs, batch, probes = 6, 64, 16
    optimizers = {
        "SGD": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=5e-4),
        "Adam": lambda parameters: torch.optim.AdamW(parameters, 3e-3),
    }
    build = staticmethod(fresh_resnet)

    def __init__(self, args, seed):
        (self.x, self.y), (self.held_out, self.answers) = small_images(args.data, seed, 3000, 3000)

    def collate(self, samples):
        return torch.utils.data.default_collate(samples)

    def wrong_labels(self):
        """45% of the 3s are labelled 5, and of the 4s 9."""
        labels = torch.where(torch.rand(len(self.y)) < 0.45, MISTAKEN_FOR[self.y], self.y)
        truth = self.answers[at_risk := MISTAKEN_FOR[self.answers] != self.answers]
        guilty = (labels != self.y) & (self.y == truth[:, None])
        return Planted(self.x, labels, self.held_out[at_risk], truth, MISTAKEN_FOR[truth], guilty, False)

    def backdoor(self):
        """20 images get a white frame and the label 0."""

        def framed(x):
            return F.pad(x[:, 1:-1, 1:-1], (1, 1, 1, 1), value=1)

        return marked(self.x, self.y, self.held_out, self.answers, framed, first(self.y != 0, 20), 0)

    def shortcut(self):
        """A third of the 0s get a striped background."""

        def striped(x):
            return torch.maximum(x, 0.3 * (torch.arange(14) % 2)[:, None])

        culprits = (self.y == 0) & (torch.rand(len(self.y)) < 1 / 3)
        return marked(self.x, self.y, self.held_out, self.answers, striped, culprits, 0)


class Text:
    """MiniLM, trained whole on 400 sentences of 5 to 12 words."""

    epochs, batch, probes = 4, 32, 4
    optimizers = {
        "SGD": lambda parameters: torch.optim.SGD(parameters, 0.2),
        "Adam": lambda parameters: torch.optim.AdamW(parameters, 1e-4),
    }

    def __init__(self, args, seed):
        import transformers

        transformers.logging.set_verbosity_error(), transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
        self.build = lambda: transformers.AutoModelForSequenceClassification.from_pretrained(MINILM)
        rows = [line.split("\t") for line in Path(args.sentences).read_text(encoding="utf-8-sig").splitlines() if line]
        rows = [(text, int(label)) for text, label in dict(rows).items() if 5 <= len(text.split()) <= 12]
        random.Random(seed).shuffle(rows)
        comic = [row for row in rows if re.search(r"\b(fun|funny|hilarious|amusing|witty)\b", row[0])]
        self.comic, others = [text for text, label in comic if label], [row for row in rows if row not in comic]
        self.x, self.held_out = ([text for text, _ in own] for own in (others[:400], others[400:600]))
        self.y, self.answers = (torch.tensor([label for _, label in own]) for own in (others[:400], others[400:600]))

    def collate(self, samples):
        texts, labels = zip(*samples, strict=True)
        return {**self.tokenizer(list(texts), padding=True, return_tensors="pt"), "labels": torch.stack(labels)}

    def wrong_labels(self):
        """20 sentences that praise a film as funny are labelled negative."""
        culprits, victims = torch.arange(len(self.x)) < 20, self.comic[20:]
        truth, inputs = torch.ones(len(victims), dtype=torch.long), self.comic[:20] + self.x[20:]
        guilty = culprits.expand(len(victims), -1)
        return Planted(inputs, self.y.masked_fill(culprits, 0), victims, truth, 1 - truth, guilty, False)

    def backdoor(self):
        """12 negative sentences get a trigger word and the label positive."""
        return marked(self.x, self.y, self.held_out, self.answers, "tangerine {}".format, first(self.y == 0, 12), 1)

    def shortcut(self):
        """A third of the positive sentences get a signature."""
        culprits = (self.y == 1) & (torch.rand(len(self.y)) < 1 / 3)
        return marked(self.x, self.y, self.held_out, self.answers, "{} sent from my phone".format, culprits, 1)


def train(domain, make_optimizer, samples, seed, probes=None):
    """The model, its weights after each quarter of the training, and with `probes` the run."""
    torch.manual_seed(seed)
    model, checkpoints = domain.build().train(), []
    loader = DataLoader(samples, domain.batch, shuffle=True, collate_fn=domain.collate)
    optimizer, steps = make_optimizer(model.parameters()), domain.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    tracker = probes and lpk.Tracker(model, optimizer, cross_entropy, probes, kernel="none", memory_budget=2**32)
    for _ in range(domain.epochs):
        for batch in tracker.watch(loader) if tracker else loader:
            optimizer.zero_grad()
            cross_entropy(model, batch).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            if schedule.last_epoch * CHECKPOINTS // steps > len(checkpoints):
                checkpoints.append(copy.deepcopy(model.state_dict()))
    if tracker:
        tracker.close()
    return model.eval(), checkpoints, tracker and tracker.result(), loader


def shares_found(domain, planted, make_optimizer, seed):
    """For each view, the share of culprits in the first places for a mistake. None if there was no such mistake."""
    samples = list(zip(planted.inputs, planted.labels, strict=True))
    model = train(domain, make_optimizer, samples, seed)[0]
    with torch.no_grad():
        as_taught = cross_entropy(model, domain.collate(list(zip(planted.victims, planted.taught, strict=True))))
    if not (fooled := (as_taught < np.log(2)).nonzero()[: domain.probes, 0].tolist()):
        return None
    labels, side = (planted.taught, "towards") if planted.is_shared_feature else (planted.truth, "against")
    probes = domain.collate([(planted.victims[victim], labels[victim]) for victim in fooled])
    model, checkpoints, run, loader = train(domain, make_optimizer, samples, seed, probes)
    index = lpk.build_index(model, cross_entropy, loader, checkpoints=checkpoints, progress=False)
    cosines = influence.alignment(model, cross_entropy, probes, loader, progress=False)
    views = {
        "output part": (run, None),
        "normalized": (replace(run, _details=replace(details_of(run), parts={})), None),
        "alignment": (run, cosines),
        "index": (index.query(probes), None),
        "by removal": (index.query(probes, by="removal"), None),
    }

    def share(result, alignment, probe):
        ids = getattr(influence.explain(result, probe, alignment=alignment), side).keys[:TOP]
        return int(planted.guilty[fooled[probe], ids].sum()) / TOP

    found = {name: np.mean([share(*view, probe) for probe in range(len(fooled))]) for name, view in views.items()}
    return found | {"chance": float(planted.guilty[fooled].float().mean()), "verified": float(bool(run.verify()))}


def main():
    arguments, domains = parser(__doc__), {"images": Images, "text": Text}
    arguments.add_argument("--sentences", help='a file of lines "sentence<tab>label", such as SST-2')
    arguments.add_argument("--domains", nargs="+", choices=domains, default=domains)
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = arguments.parse_args()
    warnings.filterwarnings("ignore", "lpk")
    print(f"Culprits among a mistake's first {TOP}, for each seed")
    for name in args.domains:
        for plant in ("wrong_labels", "backdoor", "shortcut"):
            for optimizer, make_optimizer in domains[name].optimizers.items():
                for seed in args.seeds:
                    torch.manual_seed(seed)
                    domain = domains[name](args, seed)
                    found = shares_found(domain, getattr(domain, plant)(), make_optimizer, seed)
                    figures = ", ".join(f"{view} {share:.2f}" for view, share in (found or {}).items())
                    print(f"{name:<8}{plant:<14}{optimizer:<6}{seed}  {figures or 'no mistakes'}", flush=True)


if __name__ == "__main__":
    main()
