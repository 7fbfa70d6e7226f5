"""A loop with everything that a recording of batches covers, in which loss terms can be given other weights."""

import copy
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader

import lpk
from tests.models import CASES
from tests.training import Numbered, ids_of, momentum, without_ids


@dataclass
class Training:
    case: str = "mlp"
    optimizer: object = momentum
    accumulate: int = 1
    clip: object = None
    penalty: object = None
    weigh: object = None
    epochs: int = 3
    samples: int = 12
    change: object = None
    given: dict = field(default_factory=dict)

    def __post_init__(self):
        case = CASES[self.case]
        self.model = self.given.get("model") or case.model()
        data = self.given.get("data", case.data)
        self.dataset, self.probes = Numbered(data(self.samples)), data(3)
        self.loss_fn = without_ids(self.given.get("loss_fn", case.loss_fn))

    def run(self, kept=None, start=0, **options):
        """The trained model, with a tracker if there are `options`. `kept` has a factor for each sample."""
        torch.manual_seed(1)
        model, loader = copy.deepcopy(self.model), DataLoader(self.dataset, 4 // self.accumulate, shuffle=True)
        optimizers = self.optimizer(model.parameters())
        optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
        schedules = [torch.optim.lr_scheduler.LambdaLR(own, lambda step: 0.95**step) for own in optimizers]
        if options:
            self.tracker = lpk.Tracker(model, optimizers, self.loss_fn, penalty=self.penalty, **options)
            loader = self.tracker.watch(loader)
        for number, batch in enumerate(batch for _ in range(self.epochs) for batch in loader):
            ids, step = ids_of(batch), number // self.accumulate
            losses = self.loss_fn(model, self.change(batch, step) if self.change else batch)
            losses = losses * (self.weigh(ids) if self.weigh else 1)
            loss = (losses if kept is None or step < start else losses * kept[ids]).mean()
            ((loss + 0.5 * self.penalty(model) if self.penalty else loss) / self.accumulate).backward()
            if (number + 1) % self.accumulate == 0:
                if self.clip:
                    self.clip(model.parameters())
                for own, schedule in zip(optimizers, schedules, strict=True):
                    own.step(), own.zero_grad(), schedule.step()
        if options:
            self.tracker.close()
        return model

    def record(self, folder, **options):
        return self.run(record=folder, record_as="batches", **options)

    def arguments(self, folder):
        return folder, self.model, self.loss_fn


def everything_in(model):
    return torch.cat([value.double().flatten() for value in model.state_dict().values()])


by_norm = partial(nn.utils.clip_grad_norm_, max_norm=0.6)
by_value = partial(nn.utils.clip_grad_value_, clip_value=0.1)


def ridge(model):
    return 0.1 * sum(parameter.square().sum() for parameter in model.parameters())


def uneven(ids):
    return 0.5 + ids.double().sin().square()


def two_optimizers(parameters):
    first, *rest = parameters
    return [torch.optim.AdamW([first], 0.02), momentum(rest)]
