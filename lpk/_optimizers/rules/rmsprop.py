"""The update rules of RMSprop, Adagrad and Adadelta, which divide the gradient by the root of its past squares."""

from torch import Tensor, optim

from lpk._optimizers.preconditioner import Update
from lpk._optimizers.registry import SteppedParameter, inverse_root, rule_for


def _rmsprops_gain(p: SteppedParameter) -> Tensor:
    moment = p.moment("square_avg")
    if p.group["centered"]:
        moment = moment.addcmul(p.moment("grad_avg"), p.moment("grad_avg"), value=-1)
    return inverse_root(moment, p.group["eps"], 1.0)


@rule_for(optim.RMSprop, momentum_key="momentum_buffer", later_rate=_rmsprops_gain)
def rmsprop(p: SteppedParameter) -> Update:
    return p.update(lr=p.lr, carry=float(p.group["momentum"]), gain=_rmsprops_gain(p))


@rule_for(optim.Adagrad)
def adagrad(p: SteppedParameter) -> Update:
    lr = p.lr / (1 + (p.step - 1) * p.group["lr_decay"])
    return p.update(lr=inverse_root(p.moment("sum"), p.group["eps"], lr))


@rule_for(optim.Adadelta, only_if_needed=True)
def adadelta(p: SteppedParameter) -> Update:
    """Recover the step -lr r g, r^2 = (u + eps) / (v + eps), after u has become rho u + (1 - rho) r^2 g^2."""
    rho, eps = p.group["rho"], p.group["eps"]
    gradient = (-p.gradient if p.group["maximize"] else p.gradient) + p.group["weight_decay"] * p.weight
    spread = rho * (p.moment("square_avg") + eps) + (1 - rho) * gradient.square()
    ratio_squared = (p.moment("acc_delta") + rho * eps) / spread
    return p.update(lr=p.lr * ratio_squared.nan_to_num(0.0).sqrt())
