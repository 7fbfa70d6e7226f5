"""Ready `loss_fn`s. Each takes `(model, batch)` and returns one loss for each sample.

A batch is a pair `(x, y)`, for `model(x)`, or a Hugging Face dict, for `model(**batch)` without its "labels". Where a
sample has many labels, its loss is their mean, and the class -100 does not count. A causal language model's labels
are shifted, as in Hugging Face.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpk._errors import LPKError

__all__ = ["causal_lm", "cross_entropy", "miss_probability", "squared_error"]

_IGNORED = -100
_LABEL_KEYS = ("labels", "label")


def cross_entropy(model: nn.Module, batch: Any) -> Tensor:
    """-log p(label), from logits. Labels are classes or their probabilities; a single logit is that of class 1."""
    return _class_losses(*_outputs_and_labels(model, batch), torch.neg, isinstance(batch, Mapping))


def miss_probability(model: nn.Module, batch: Any) -> Tensor:
    """1 - p(label), for what `cross_entropy` takes. It lies in [0, 1], as the generalization bounds assume."""
    return _class_losses(*_outputs_and_labels(model, batch), lambda log_p: -log_p.expm1(), isinstance(batch, Mapping))


def squared_error(model: nn.Module, batch: Any) -> Tensor:
    """The mean of (output - target)^2 over a sample's outputs."""
    outputs, targets = _outputs_and_labels(model, batch)
    if outputs.squeeze().shape != targets.squeeze().shape:
        raise _mismatch(outputs, targets, "squared_error needs one target for each output")
    return (outputs.reshape(targets.shape) - targets).square().reshape(len(targets), -1).mean(1)


def causal_lm(model: nn.Module, batch: Any) -> Tensor:
    """The mean cross-entropy of each next token.

    A dict's "labels" line up with its "input_ids", as in Hugging Face; without them, all tokens that its
    "attention_mask" leaves count. A batch may also be token ids alone, or `(x, y)` where y holds the next tokens;
    a y that repeats x is shifted.
    """
    if isinstance(batch, Mapping):
        inputs, labels = _without_labels(batch), _shifted(_token_labels(batch))
    else:
        inputs, labels = _token_pair(batch)
    logits = _outputs(model, inputs)
    if logits.ndim != 3 or logits.shape[:2] != labels.shape:
        need = "causal_lm needs logits of shape (samples, tokens, words), and a label for each token"
        raise _mismatch(logits, labels, need)
    return _class_losses(logits, labels, torch.neg, classes_last=True)


def _token_pair(batch: Any) -> tuple[Any, Tensor]:
    """The model's inputs, and the next token at each position."""
    batch = [batch] if isinstance(batch, Tensor) else batch
    inputs, labels = _checked_pair([*batch, *batch] if len(batch) == 1 else batch)
    ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
    if _labels_repeat_ids(ids, labels):
        return inputs, _shifted(labels)
    are_tokens = isinstance(ids, Tensor) and not ids.is_floating_point() and ids[:, 1:].gt(1).any()
    if are_tokens and ((labels == 0) | (labels == 1)).all():
        raise LPKError(
            "In the pair (x, y), y has only 0s and 1s, like an attention mask; causal_lm takes it for the next tokens. "
            'Pass a dict with "input_ids" and "attention_mask", or with "labels".'
        )
    return inputs, labels


def _token_labels(batch: Mapping[str, Any]) -> Tensor:
    """A dict's unshifted "labels", or else its "input_ids", with those that the mask rules out set to be ignored."""
    if "labels" in batch:
        return batch["labels"]
    if "input_ids" not in batch:
        raise LPKError(f'The batch has neither "input_ids" nor "labels"; its keys are {", ".join(map(str, batch))}.')
    if (mask := batch.get("attention_mask")) is None:
        return batch["input_ids"]
    return batch["input_ids"].masked_fill((mask == 0) | (mask.roll(1, 1) == 0), _IGNORED)  # padding predicts nothing


def _shifted(labels: Tensor) -> Tensor:
    """Each position's next token. The logits stay whole, since cutting them would copy them."""
    return F.pad(labels[..., 1:], (0, 1), value=_IGNORED)


def _checked_pair(batch: Any) -> tuple[Any, Tensor]:
    if not isinstance(batch, tuple | list) or len(batch) != 2 or not isinstance(batch[1], Tensor):
        size = f" of {len(batch)} items" if isinstance(batch, tuple | list) else ""
        raise LPKError(
            f"The batch is a {type(batch).__name__}{size}; lpk.losses takes a pair (x, y), where y is a tensor, or a "
            'dict with "labels". Pick those out first, as in lambda model, batch: cross_entropy(model, batch[:2]).'
        )
    return batch[0], batch[1]


def _without_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in _LABEL_KEYS}


def _outputs_and_labels(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(batch, Mapping):
        inputs, labels = _checked_pair(batch)
        return _outputs(model, inputs), labels
    if (key := next((key for key in _LABEL_KEYS if key in batch), None)) is None:
        raise LPKError(f'The batch has no "labels"; its keys are {", ".join(map(str, batch))}.')
    inputs, labels = _without_labels(batch), batch[key]
    if labels.ndim == 2 and _is_encoder_decoder(model):  # it makes the decoder's inputs from them
        inputs["labels"] = labels
    elif labels.ndim == 2 and _labels_repeat_ids(inputs.get("input_ids"), labels) and _is_causal(model):
        labels = _shifted(labels)  # as Hugging Face does for such a model
    return _outputs(model, inputs), labels


def _labels_repeat_ids(ids: Tensor | None, labels: Tensor) -> bool:
    return ids is not None and ids.shape == labels.shape and bool(((labels == ids) | (labels == _IGNORED)).all())


def _is_causal(model: nn.Module) -> bool:
    return any(getattr(module, "can_generate", bool)() for module in model.modules())


def _is_encoder_decoder(model: nn.Module) -> bool:
    inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    return getattr(getattr(inner, "config", None), "is_encoder_decoder", False)


def _outputs(model: nn.Module, inputs: Any) -> Tensor:
    """Run the model, and return its outputs or logits in at least single precision."""
    returned = model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
    outputs = returned.get("logits") if isinstance(returned, Mapping) else getattr(returned, "logits", returned)
    if not isinstance(outputs, Tensor):
        raise LPKError(
            f'The model returned a {type(returned).__name__}; lpk.losses needs a tensor, or something with "logits". '
            "Write a loss_fn that picks the output."
        )
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def _class_losses(logits: Tensor, labels: Tensor, loss: Callable[[Tensor], Tensor], classes_last: bool) -> Tensor:
    """Each sample's mean `loss` over its labels. `loss` takes a label's log-probability, and is 0 at 0."""
    if logits.numel() == labels.numel() == len(labels):
        counts = labels.flatten() != _IGNORED
        if ((labels.flatten() < 0) & counts).any() or (labels > 1).any():
            raise _mismatch(logits, labels, "for a single logit, labels must be from 0 to 1")
        log_p, chance = F.pad(logits.reshape(-1, 1), (1, 0)).log_softmax(1), labels.flatten().to(logits)
        return counts * ((1 - chance) * loss(log_p[:, 0]) + chance * loss(log_p[:, 1]))
    if labels.is_floating_point():
        has_right_shape = labels.shape == logits.shape and labels.ndim == 2
        if not has_right_shape or (labels < 0).any() or ((labels.sum(1) - 1).abs() > 1e-2).any():
            raise _mismatch(logits, labels, "labels must be integers, or each sample's class probabilities")
        return (labels * loss(logits.log_softmax(1))).sum(1)
    labels = labels[:, 0] if logits.ndim == 2 and labels.shape[1:] == (1,) else labels
    logits = logits.movedim(_class_axis(logits, labels, classes_last), -1)
    log_p = -F.cross_entropy(logits.flatten(0, -2), labels.flatten().long(), reduction="none")
    counts = (labels != _IGNORED).reshape(len(labels), -1).sum(1)
    return loss(log_p).view(len(labels), -1).sum(1) / counts.clamp(min=1)


def _class_axis(logits: Tensor, labels: Tensor, classes_last: bool) -> int:
    """The axis of `logits` that holds the classes: the second, as in torch, or the last, as for tokens."""
    axes = {axis for axis in (1, logits.ndim - 1) if logits.shape[:axis] + logits.shape[axis + 1 :] == labels.shape}
    if len(axes) > 1 and not classes_last:
        need = "the classes may be along the second axis or the last; write a loss_fn that says"
        raise _mismatch(logits, labels, need)
    if not axes:
        raise _mismatch(logits, labels, "the labels need the shape of the outputs without the axis of the classes")
    return max(axes)


def _mismatch(outputs: Tensor, labels: Tensor, need: str) -> LPKError:
    return LPKError(
        f"The model's outputs have shape {tuple(outputs.shape)}, and the labels have shape {tuple(labels.shape)} "
        f"and dtype {labels.dtype}: {need}."
    )
