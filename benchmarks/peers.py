"""Other ways to get one probe-by-batch product of gradients at each step. Each is a generator, as `training` is."""

import copy
import importlib.util

import torch
import torch.nn.functional as F
from workloads import logits, sample_losses, sgd


def _loop(work, steps, model, product):
    """`product(batch)` also leaves the batch's gradient on the model."""
    optimizer = sgd(model.parameters())
    yield None
    for batch in work.loader(steps):
        optimizer.zero_grad()
        found = product(batch)
        optimizer.step()
        yield found


def with_vmap(work, steps):
    model = copy.deepcopy(work.model)
    if hasattr(model, "set_attn_implementation"):
        model.set_attn_implementation("eager")

    def loss(weights, x, y):
        return sample_losses(lambda x: torch.func.functional_call(model, weights, (x,)), (x[None], y[None]))[0]

    def gradients(batch):
        weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
        return torch.func.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")(weights, *batch)

    def product(batch):
        probes, samples = gradients(work.probes), gradients(batch)
        for name, parameter in model.named_parameters():
            parameter.grad = samples[name].mean(0)
        return sum(probes[name].flatten(1) @ samples[name].flatten(1).T for name in samples)

    return _loop(work, steps, model, product)


def _untied(work):
    """The peers need GPT-2's head untied and its positions given for every sample."""
    model = copy.deepcopy(work.model)
    if hasattr(model, "lm_head"):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        model.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"position_ids": torch.arange(64).to(args[0]).expand_as(args[0])}),
            with_kwargs=True,
        )
    return model


def _backward(model, batch):
    F.cross_entropy(logits(model, batch[0]).flatten(0, -2), batch[1].flatten()).backward()


def with_opacus(work, steps):
    from opacus import GradSampleModule

    model = GradSampleModule(_untied(work), strict=False)

    def gradients(batch):
        model.zero_grad(set_to_none=True)
        _backward(model, batch)
        return [parameter.grad_sample.flatten(1) for parameter in model.parameters()]

    return _loop(
        work, steps, model, lambda b: sum(p @ s.T for p, s in zip(gradients(work.probes), gradients(b), strict=True))
    )


def with_dattri(work, steps):
    from dattri_llm import REGISTER_ALL, CaptureCallback, HookManager, HookManagerConfig

    model, capture = _untied(work), CaptureCallback()
    manager = HookManager(model, config=HookManagerConfig(linear_io=REGISTER_ALL), callbacks=[capture])

    def gradients(batch):
        model.zero_grad()
        _backward(model, batch)
        return capture.record.gradient

    with manager.collect():
        yield from _loop(work, steps, model, lambda b: gradients(work.probes).similarity(gradients(b), reduce="all"))


def available():
    peers = {"vmap(grad)": with_vmap, "Opacus": with_opacus, "dattri-llm": with_dattri}
    modules = {"Opacus": "opacus", "dattri-llm": "dattri_llm"}
    return {name: peer for name, peer in peers.items() if importlib.util.find_spec(modules.get(name, "torch"))}
