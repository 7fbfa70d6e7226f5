"""Slow, obvious float64 references. They use autograd a sample at a time, and nothing from lpk."""

import copy

import torch


def take(batch, rows):
    if isinstance(batch, dict):
        return {key: take(value, rows) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return tuple(take(value, rows) for value in batch)
    return batch[rows]


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def flat_gradient(model, loss, retain_graph=False):
    model.zero_grad()
    loss.backward(retain_graph=retain_graph)
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in trainable(model))


def jacobian(model, loss_fn, batch):
    """One row per sample, at the model's present weights and mode."""
    count = len(loss_fn(model, batch))
    samples = (take(batch, slice(i, i + 1)) for i in range(count))
    return torch.stack([flat_gradient(model, loss_fn(model, sample).sum()) for sample in samples])


def jacobian_in_place(model, loss_fn, batch):
    """`jacobian` for a batch that cannot be cut."""
    return torch.stack([flat_gradient(model, loss, retain_graph=True) for loss in loss_fn(model, batch)])


def tangent_kernel(model, loss_fn, a, b):
    model = copy.deepcopy(model).eval()
    return jacobian(model, loss_fn, a) @ jacobian(model, loss_fn, b).T


def relative_error(actual, expected):
    return float((actual.detach() - expected).norm() / expected.norm())


def worst_entry(actual, expected):
    """The largest difference, over the largest entry."""
    assert actual.shape == expected.shape
    return float((actual.detach() - expected).abs().max() / expected.abs().max())


LEFT, TRAPEZOID = [(0.0, 1.0)], [(0.0, 0.5), (1.0, 0.5)]


def midpoints(count):
    return [((k + 0.5) / count, 1 / count) for k in range(count)]


def batched_jacobian(model, loss_fn, batch):
    """`jacobian` for long runs of models that vmap takes."""
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights, *sample):
        call = lambda x: torch.func.functional_call(model, weights, (x,))  # noqa: E731
        return loss_fn(call, [column[None] for column in sample])[0]

    grads = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))(weights, *batch)
    return torch.cat([grad.flatten(1) for grad in grads.values()], 1)


FORMULAS = ("SGD", "Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "RMSprop", "Adagrad", "Adafactor")


def has_formula(optimizer):
    """Whether an `Account` can follow this optimizer."""
    return type(optimizer).__name__ in FORMULAS


class Account:
    """Follows an untracked training run and keeps one momentum buffer per sample, forward in time.

    The loop calls `share` with each sample's term of its loss. Whatever multiplies the summed shares on their way to
    the optimizer is taken for clipping, unless `clipped` is off. With `only`, contributions are of those parameters.
    """

    def __init__(self, model, optimizer, loss_fn, probes, samples, nodes, clipped=False, jacobian=jacobian, only=None):
        self.model, self.loss_fn, self.probes, self.nodes, self.clipped = model, loss_fn, probes, nodes, clipped
        self.jacobian, self.twin = jacobian, copy.deepcopy(model).eval()
        size, count = len(flat(trainable(model))), len(loss_fn(self.twin, probes))
        self.shares, self.momenta = torch.zeros(2, samples, size, dtype=torch.float64)
        self.contributions = torch.zeros(count, samples, dtype=torch.float64)
        self.kernel = torch.zeros(count, count, dtype=torch.float64)
        self.self_influence = torch.zeros(samples, dtype=torch.float64)
        named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        self.counted = flat(torch.full_like(p, only is None or name in only) for name, p in named)
        self.complexity, self.own, self.moments, self.steps = 0.0, [], {}, 0
        self.follow(optimizer)

    def follow(self, optimizer):
        optimizer.register_step_pre_hook(self.before)
        optimizer.register_step_post_hook(self.after)

    def share(self, ids, losses, weights):
        """The loop's loss is the sum of `weights` times `losses`."""
        for i, loss, weight in zip(ids, losses, torch.as_tensor(weights, dtype=losses.dtype).expand(len(ids))):  # noqa: B905
            grads = torch.autograd.grad(loss, trainable(self.model), retain_graph=True, materialize_grads=True)
            self.shares[i] += weight * flat(grads)
            self.own.append((i, flat(grads).double(), weight))

    def before(self, *_):
        self.start = flat(trainable(self.model))
        self.gradient = flat(torch.zeros_like(p) if p.grad is None else p.grad for p in trainable(self.model))

    def probe_gradients(self, weights):
        self.twin.load_state_dict(self.model.state_dict())
        torch.nn.utils.vector_to_parameters(weights, trainable(self.twin))
        return self.jacobian(self.twin, self.loss_fn, self.probes)

    def after(self, optimizer, *_):
        self.steps += 1
        step = flat(trainable(self.model)) - self.start
        a, c, p, q, metric = self.coefficients(optimizer)
        factor = (self.gradient / self.shares.sum(0)).nan_to_num(1, 1, 1) if self.clipped else 1
        shares = self.shares * factor * (-1 if optimizer.defaults.get("maximize") else 1)
        self.momenta = a * self.momenta + c * shares
        moves = -p * self.momenta - q * shares
        for fraction, weight in self.nodes:
            gradients = self.probe_gradients(self.start + fraction * step).double()
            self.contributions += weight * (gradients * self.counted) @ moves.T
            self.kernel += weight * (gradients * metric) @ gradients.T
        for i, gradient, weight in self.own:
            self.self_influence[i] += abs(weight) * (gradient * metric * factor) @ gradient
        mean_square = torch.stack([gradient @ gradient for _, gradient, _ in self.own]).mean()
        self.complexity += float(step.norm() * mean_square.sqrt()) / len(self.shares) ** 0.5
        self.shares, self.own = torch.zeros_like(self.shares), []

    def coefficients(self, optimizer):
        """a, c, p, q of m = a m + c g and step = -p m - q g, and the metric, from torch's documented algorithms."""
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        sizes = [p.numel() for p in trainable(self.model)]

        def setting(key, index=None):
            values = [groups[id(p)][key] for p in trainable(self.model)]
            values = torch.tensor([v if index is None else v[index] for v in values], dtype=torch.float64)
            return values.repeat_interleave(torch.tensor(sizes))

        def average(key, value, decay):
            self.moments[key] = decay * self.moments.get(key, 0) + (1 - decay) * value
            return self.moments[key]

        assert has_formula(optimizer)
        kind, options = type(optimizer).__name__, optimizer.defaults
        if kind == "Adafactor":
            return self.adafactor(groups, from_torch="d" in options)
        lr = setting("lr")
        g = self.gradient * (-1 if options["maximize"] else 1)
        g = g if kind == "AdamW" or options.get("decoupled_weight_decay") else g + setting("weight_decay") * self.start
        if kind == "SGD":
            momentum = setting("momentum")
            c = 1 if self.steps == 1 else 1 - setting("dampening")
            return (momentum, c, lr * momentum, lr, lr) if options["nesterov"] else (momentum, c, lr, 0, lr)
        if kind in ("Adam", "AdamW"):
            beta1, beta2 = setting("betas", 0), setting("betas", 1)
            v = average("v", g * g, beta2)
            if options["amsgrad"]:
                v = self.moments["max"] = torch.maximum(v, self.moments.get("max", v))
            metric = lr / ((v / (1 - beta2**self.steps)).sqrt() + options["eps"])
            return beta1, 1 - beta1, metric / (1 - beta1**self.steps), 0, metric
        if kind in ("NAdam", "RAdam", "Adamax"):
            (beta1, beta2), eps, t = options["betas"], options["eps"], self.steps
            v = average("v", g * g, beta2)
            if kind == "NAdam":
                mu = beta1 * (1 - 0.5 * 0.96 ** (torch.arange(1, t + 2).double() * options["momentum_decay"]))
                metric = lr / ((v / (1 - beta2**t)).sqrt() + eps)
                now = float(self.moments.setdefault("mu", torch.ones(())).mul_(float(mu[-2])))  # float32, as in torch
                return beta1, 1 - beta1, metric * mu[-1] / (1 - now * mu[-1]), metric * (1 - mu[-2]) / (1 - now), metric
            if kind == "Adamax":
                self.moments["max"] = torch.maximum(beta2 * self.moments.get("max", 0 * g), g.abs() + eps)
                metric = lr / self.moments["max"]
            else:
                limit = 2 / (1 - beta2) - 1
                rho = limit - 2 * t * beta2**t / (1 - beta2**t)
                r = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
                metric = lr * (r * (1 - beta2**t)) ** 0.5 / (v.sqrt() + eps) if rho > 5 else lr
            return beta1, 1 - beta1, metric / (1 - beta1**t), 0, metric
        if kind == "Adadelta":
            v = average("v", g * g, options["rho"])
            ratio = ((self.moments.get("u", 0) + options["eps"]) / (v + options["eps"])).sqrt()
            average("u", (ratio * g) ** 2, options["rho"])
            return 0, 1, lr * ratio, 0, lr * ratio
        if kind == "RMSprop":
            v = average("v", g * g, options["alpha"])
            v = v - average("mean", g, options["alpha"]) ** 2 if options["centered"] else v
            c = 1 / (v.sqrt() + options["eps"])
            return setting("momentum"), c, lr, 0, lr * c
        self.moments["sum"] = self.moments.get("sum", 0) + g * g
        p = lr / (1 + (self.steps - 1) * options["lr_decay"]) / (self.moments["sum"].sqrt() + options["eps"])
        return 0, 1, p, 0, p

    def adafactor(self, groups, from_torch):
        """From the whole table of squared gradients, of which the optimizer keeps only the rows' and columns' means."""
        parameters, t, rates = trainable(self.model), self.steps, []
        gradients, weights = (vector.split([p.numel() for p in parameters]) for vector in (self.gradient, self.start))
        for number, (p, g, w) in enumerate(zip(parameters, gradients, weights, strict=True)):
            group, g, size = groups[id(p)], g.view(p.shape), float(w.square().mean().sqrt())
            new = t ** group["beta2_decay" if from_torch else "decay_rate"]
            squares = g * g + (0 if from_torch else group["eps"][0])
            v = self.moments[number] = (1 - new) * self.moments.get(number, 0) + new * squares
            if p.ndim > 1:
                v = v.sum(-1, keepdim=True) * v.sum(-2, keepdim=True) / v.sum((-1, -2), keepdim=True)
            clip = max(1, (g * g / v).mean().sqrt() / group["d" if from_torch else "clip_threshold"])
            lr = min(group["lr"] or 1e-2, t**-0.5) * (
                max(size, group["eps"][1]) if group.get("scale_parameter", True) else 1
            )
            rates.append(lr / clip / v.sqrt())
        beta1 = group.get("beta1") or 0
        return beta1, (1 - beta1) * flat(rates), 1, 0, flat(rates)
