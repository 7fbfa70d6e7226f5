"""What can be noticed during a run, by the short keys under which it is stored."""

from lpk._errors import some_of
from lpk._run.early_credit import YOUNG_STEPS
from lpk._run.figures import Audits

# Why a ledger may not add up, each with its remedy.
CAUSES = {
    "half_base": (
        "the probes ran on frozen weights in half precision, which rounds their losses. They run in float32 if such a "
        "copy of those weights fits memory_budget and the model works with it; or load the model in float32"
    ),
    "rows": (
        "lpk could not tell which samples some rows of a pass belong to, since loss_fn does not depend on them or "
        "does not repeat that pass. Make loss_fn the loss that the loop trains, pass the batch to tracker.observe "
        "after any change that the loop makes to it, and use use_reentrant=False in checkpoints"
    ),
    "coupled": (
        "an output of the model went into the losses of several samples, so its rows have no one owner. For a "
        "contrastive loss, let loss_fn return each sample's own term; the loop can go on training the whole loss"
    ),
    "head": (
        "the loop computed the model's head inside its loss, as TRL does, and trained another loss than loss_fn, so "
        "lpk could not split the head's gradient among the samples. Make loss_fn the loss that is trained"
    ),
    "after_mean": (
        "a parameter scaled the loss after the mean over the batch, as a learned task weight does, so its gradient "
        "belongs to no sample. Apply it to each sample's loss before the mean, in the loop and in loss_fn"
    ),
    "gradient": (
        "the optimizer's gradient was not the sum of the samples' shares. Likely causes are an undeclared regularizer "
        "(pass it as penalty=), noise added to the gradient, a missing zero_grad(), or one of several optimizers "
        "that gathers more passes than the others"
    ),
    "update": (
        "the weights moved by something other than the optimizer's update rule. Likely causes are weights edited "
        "between steps (as by a wrapper such as Lookahead), a second optimizer that was not passed in a list with the "
        "first, or an optimizer subclass with a rule of its own (see register_update_rule)"
    ),
    "grew": (
        "the model gained a part that changed the probes' loss at a stroke, which is no sample's doing. Let a new part "
        "begin by changing nothing, as LoRA does, or track the two stages apart"
    ),
    "mismatch": (
        "the probes' loss changed in a way that its gradient does not show, even over short stretches of a step, so "
        "lpk stopped refining for it. Either the gradient is not the loss's derivative (a detach(), as of DoRA's "
        "norm, or a straight-through estimator, as in fake quantization), or the loss jumps (routed experts, coarse "
        "rounding). Credit follows the gradient; a larger rtol accepts the difference"
    ),
    "stale": (
        "the probes' loss was another than lpk had been following, through Python state that it cannot watch, such as "
        "a file's contents. That changed after the audit before, and perhaps after the last step. Keep what changes "
        "the loss in an attribute of the model"
    ),
    "precision": "the weights are in half precision, which rounds each update. Use float32 weights and autocast",
}

# What the theorems behind the bounds assume and a run can break.
ASSUMPTIONS = {
    "steps": "training took finite steps, and the theorem is for gradient flow",
    "kinks": "the loss has kinks, as from ReLU, so the flow was followed in short straight steps",
    "optimizer": "the optimizer is not plain SGD; no theorem covers the bound there",
    "regularizer": "weight decay or a penalty moved the weights along with the loss",
    "batch_statistics": "BatchNorm in training mode gives a sample no gradient of its own; its share stood in",
    "other_loss": (
        "the loop trains another loss than loss_fn (label smoothing, mixup or reordered rows, say), "
        "so the gradient norms are approximate"
    ),
    **dict.fromkeys(
        ("gradient", "rows", "coupled", "after_mean", "head"), "the gradient had a part that no sample accounts for"
    ),
    "update": "the weights moved by something other than the optimizer's update",
    "stretch": "this is a stretch of a run, so its initial weights already depend on the training set",
}

# What `run.notes` says. What is usual in training, such as momentum, is left out.
NOTICES = {
    **{key: f"From step {{step}}, {cause}." for key, cause in CAUSES.items()},
    "other_loss": f"From step {{step}}, {ASSUMPTIONS['other_loss']}.",
    "kinks": "The loss has kinks, as from ReLU, so the flow was followed in short straight steps.",
    "momentum": (
        "Before step {step}, the optimizer's momentum was cleared or replaced. Earlier samples get no credit for what "
        'took its place, which is booked as other["earlier_momentum"].'
    ),
    "changed_afterwards": (
        "The model was changed after the last tracked step, as by weight averaging, pruning or loading a checkpoint. "
        "The run and its final_loss describe the model as that step left it."
    ),
    "unchecked_ids": (
        "From step {step}, the sample ids are unchecked: collate_fn changes the samples too much, or at random, to "
        "tell whether it keeps their order. They are right if it does. If not, name the rows with tracker.observe."
    ),
    "audit_raised": (
        "The audit of step {step} raised an error, as for lack of memory or in a model that cannot be run a second "
        "time. Such steps are booked as usual, and do not count as audited."
    ),
    "stale_loss": (
        "By step {step}, loss_fn had changed through Python state that lpk cannot watch, such as a file's contents. "
        "In up to 8 batches before, self_influence and the bound rest on the earlier loss_fn."
    ),
    "young_again": (
        "Most recently in step {step}, some parameters began with a new second moment, as after unfreezing or a reset "
        "of the optimizer. Unless they had a warm-up, that batch's credit is mostly noise, and it may lead a ranking; "
        f"run.since(a result from {YOUNG_STEPS} steps later) is free of it."
    ),
    "new_dataset": "From step {step}, the trainer used a new dataset, and sample ids are indices into that one.",
    "superseded": "After step {step}, a newer tracker followed the model, and this one was closed.",
    "stretch": "This is the stretch after step {step} of a longer run. Other notes count that run's steps.",
}

# These notes keep the last step that showed them, and all others the first.
KEPT_AT_LAST_STEP = ("young_again",)


def early_noise(steps: int) -> str:
    return (
        f"In its first {steps} steps the optimizer divided by a second moment that had seen too few gradients. Their "
        "credit adds up, but its split among the samples is mostly noise. A warm-up from zero avoids that, such as a "
        "trainer's warmup_steps=10."
    )


def unplaced_shares(parameters: list[str]) -> str:
    return (
        f"Shares of {some_of(parameters, 3)} have no positions, as after pooling or in a convolution, a "
        "recurrent layer or a normed weight. tokens() spreads their credit evenly over the positions that have some "
        "of their own."
    )


def failed_audit(audits: Audits) -> str:
    return (
        f"The audit of step {audits.failed_step} failed: the samples' shares of {audits.failed_parameter} are not "
        "those that autograd gives, so credit has gone to the wrong samples. A hook that edits gradients in the "
        "backward pass can do that; otherwise it is a fault in lpk."
    )
