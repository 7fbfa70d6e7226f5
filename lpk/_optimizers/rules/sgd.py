"""The update rule of SGD, with momentum, dampening and Nesterov's form."""

from torch import optim

from lpk._optimizers.preconditioner import Update
from lpk._optimizers.registry import SteppedParameter, rule_for


@rule_for(optim.SGD, by_group=True, momentum_key="momentum_buffer")
def sgd(p: SteppedParameter) -> Update:
    momentum = float(p.group["momentum"])
    gain = 1 - float(p.group["dampening"]) if momentum else 1.0
    if p.group["nesterov"] and momentum:
        return p.update(lr=p.lr, carry=momentum, gain=gain, of_momentum=momentum, of_gradient=1.0)
    return p.update(lr=p.lr, carry=momentum, gain=gain)
