import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import lpk
from lpk import losses
from tests import reference
from tests.models import bert, gpt2, next_token_loss, padded_text, text_class_loss
from tests.training import Numbered

AS_GIVEN = nn.Identity()


def probabilities(logits, labels):
    """Of each label that counts, for logits with the classes last."""
    rows = zip(logits.flatten(0, -2), labels.flatten(), strict=True)
    return torch.stack([row.exp()[label] / row.exp().sum() for row, label in rows if label != -100])


@pytest.mark.parametrize(("shape", "class_axis"), [((4, 3), 1), ((1, 3), 1), ((4, 5, 3), 2), ((4, 3, 2, 5), 1)])
def test_class_losses_are_means_over_the_labels_that_count(shape, class_axis):
    logits = torch.randn(shape, dtype=torch.float64)
    classes_last = logits.movedim(class_axis, -1)
    labels = torch.randint(3, classes_last.shape[:-1])
    if labels.ndim > 1:
        labels[1, :1] = -100
    own = [probabilities(row[None], label[None]) for row, label in zip(classes_last, labels, strict=True)]
    torch.testing.assert_close(
        losses.cross_entropy(AS_GIVEN, (logits, labels)), torch.stack([-p.log().mean() for p in own])
    )
    torch.testing.assert_close(
        losses.miss_probability(AS_GIVEN, [logits, labels.int()]), torch.stack([1 - p.mean() for p in own])
    )


def test_soft_labels_a_single_logit_and_a_column_of_labels():
    logits, soft, classes = torch.randn(4, 3), torch.rand(4, 3).softmax(1), torch.tensor([0, 1, 1, 0])
    torch.testing.assert_close(
        losses.cross_entropy(AS_GIVEN, (logits, soft)), F.cross_entropy(logits, soft, reduction="none")
    )
    torch.testing.assert_close(losses.miss_probability(AS_GIVEN, (logits, soft)), 1 - (soft * logits.softmax(1)).sum(1))
    torch.testing.assert_close(*(losses.cross_entropy(AS_GIVEN, (logits, y)) for y in (classes[:, None], classes)))
    binary = F.binary_cross_entropy_with_logits(logits[:, 0], classes.float(), reduction="none")
    for batch in ((logits[:, 0], classes), (logits[:, :1], classes.float()), (logits[:, :1], classes[:, None].bool())):
        torch.testing.assert_close(losses.cross_entropy(AS_GIVEN, batch), binary)
        torch.testing.assert_close(losses.miss_probability(AS_GIVEN, batch), 1 - (-binary).exp())


def test_a_sample_without_labels_has_no_loss_and_half_precision_is_widened():
    found = losses.cross_entropy(AS_GIVEN, (torch.randn(2, 4, 3).bfloat16(), torch.tensor([[-100] * 4, [0] * 4])))
    assert found[0] == 0 < found[1] and found.dtype == torch.float32


@pytest.mark.parametrize(("outputs", "targets"), [((4, 1), (4,)), ((4,), (4, 1)), ((4, 2, 3), (4, 2, 3)), ((), (1,))])
def test_squared_error_never_broadcasts(outputs, targets):
    x, y = torch.randn(outputs), torch.randn(targets)
    expected = [F.mse_loss(a, b) for a, b in zip(x.reshape(len(y), -1), y.reshape(len(y), -1), strict=True)]
    torch.testing.assert_close(losses.squared_error(AS_GIVEN, (x, y)), torch.stack(expected))


def transformers():
    return importlib.import_module("transformers")


def t5():
    sizes = {"vocab_size": 11, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers().T5ForConditionalGeneration(transformers().T5Config(**sizes, decoder_start_token_id=0))


def with_token_labels(batch):
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


HUGGING_FACE = [
    (bert, losses.cross_entropy, dict),
    (gpt2, losses.causal_lm, with_token_labels),
    (t5, losses.cross_entropy, with_token_labels),
    (lambda: transformers().BertForMaskedLM(bert().config), losses.cross_entropy, with_token_labels),
]


@pytest.mark.parametrize(("build", "loss_fn", "prepare"), HUGGING_FACE, ids=["classes", "causal", "seq2seq", "masked"])
def test_a_samples_loss_is_the_models_own_and_a_loop_on_that_is_tracked(build, loss_fn, prepare):
    model, batch = build().eval(), prepare(padded_text(6))
    own = [model(**reference.take(batch, slice(i, i + 1))).loss for i in range(6)]
    torch.testing.assert_close(loss_fn(model, transformers().BatchEncoding(batch)), torch.stack(own))
    optimizer = torch.optim.SGD(model.train().parameters(), 0.01)
    with lpk.Tracker(model, optimizer, loss_fn, prepare(padded_text(2))) as tracker:
        for batch in tracker.watch(DataLoader([reference.take(batch, i) for i in range(6)], 3)):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
    assert tracker.result().verify().passed and not tracker.result().notes


def test_causal_lm_takes_every_usual_form_of_batch():
    model, batch = gpt2().eval(), padded_text(4)
    del batch["labels"]
    torch.testing.assert_close(losses.causal_lm(model, batch), next_token_loss(model, batch))
    ids = torch.randint(11, (4, 6))
    expected = next_token_loss(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    for form in (ids, [ids], (ids, ids), (ids[:, :-1], ids[:, 1:]), {"input_ids": ids}):
        torch.testing.assert_close(losses.causal_lm(model, form), expected)
    mask = F.pad(torch.ones_like(ids), (2, 0))
    left = {"input_ids": F.pad(ids, (2, 0)), "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    torch.testing.assert_close(losses.causal_lm(model, left), expected)


def test_tracking_with_a_ready_loss_gives_what_a_written_one_does():
    model, loader, probes, runs = bert().double(), DataLoader(Numbered(padded_text(6)), 3), padded_text(2), []
    for loss_fn in (losses.cross_entropy, text_class_loss):
        optimizer = torch.optim.Adam((own := copy.deepcopy(model).eval()).parameters())
        with lpk.Tracker(own, optimizer, loss_fn, probes) as tracker:
            for batch in tracker.watch(loader):
                optimizer.zero_grad()
                loss_fn(own, batch).mean().backward()
                optimizer.step()
        runs.append(tracker.result())
    torch.testing.assert_close(
        *((run.contributions, run.self_influence, lpk.influence.label_errors(run)) for run in runs)
    )


def test_the_error_for_a_models_own_loss_names_these():
    model = bert()
    with pytest.raises(lpk.LPKError, match=r'reduction="none".*\.loss.*lpk\.losses\.cross_entropy'):
        lpk.Tracker(model, torch.optim.SGD(model.parameters()), lambda model, b: model(**b).loss, padded_text(3))


@pytest.mark.parametrize(
    ("loss_fn", "batch", "message"),
    [
        (losses.cross_entropy, (torch.ones(2, 3), torch.ones(2, 3)), "class probabilities"),
        (losses.cross_entropy, (torch.ones(2, 3), torch.ones(2)), "must be integers"),
        (losses.cross_entropy, (torch.ones(2, 1), torch.tensor([-1, 1])), "from 0 to 1"),
        (losses.cross_entropy, (torch.ones(2, 3), torch.ones(2, 3).long()), "without the axis of the classes"),
        (losses.cross_entropy, (torch.ones(2, 3, 3), torch.ones(2, 3).long()), "second axis or the last"),
        (losses.cross_entropy, (torch.ones(2, 3),) * 3, "tuple of 3 items"),
        (losses.cross_entropy, {"input": torch.ones(2), "target": torch.ones(2)}, "keys are input, target"),
        (losses.cross_entropy, ((torch.ones(2),), torch.ones(2)), "returned a tuple"),
        (losses.squared_error, (torch.ones(2, 3), torch.ones(2)), "one target for each output"),
        (losses.causal_lm, {"input": torch.ones(2, 3, 4), "labels": torch.ones(2).long()}, "a label for each token"),
        (losses.causal_lm, {"input": torch.ones(2, 3, 4)}, "neither"),
    ],
)
def test_refusals(loss_fn, batch, message):
    with pytest.raises(lpk.LPKError, match=message):
        loss_fn(AS_GIVEN, batch)


def test_the_other_losses_shift_a_causal_models_labels_too():
    model, ids = gpt2().eval(), torch.randint(11, (3, 5))
    batch = {"input_ids": ids, "labels": ids}
    next_token = model(ids).logits[:, :-1].softmax(2).gather(2, ids[:, 1:, None])[..., 0]
    torch.testing.assert_close(losses.miss_probability(model, batch), 1 - next_token.mean(1))
    torch.testing.assert_close(losses.cross_entropy(model, batch).mean(), model(**batch).loss)


def test_a_mask_is_not_taken_for_labels_and_a_pair_may_hold_a_dict():
    model, ids = gpt2().eval(), torch.randint(2, 11, (3, 5))
    torch.testing.assert_close(losses.causal_lm(model, ({"input_ids": ids}, ids)), losses.causal_lm(model, ids))
    with pytest.raises(lpk.LPKError, match="like an attention mask"):
        losses.causal_lm(model, (ids, torch.ones_like(ids)))


def test_a_single_logit_skips_ignored_labels_and_refuses_signs():
    logits = torch.tensor([[0.5], [-1.0], [2.0]])
    found = losses.cross_entropy(nn.Identity(), (logits, torch.tensor([1, -100, 0])))
    torch.testing.assert_close(found, F.softplus(torch.tensor([-0.5, -torch.inf, 2.0])))
    with pytest.raises(lpk.LPKError, match=r"shape \(3, 1\).*int64: for a single logit"):
        losses.cross_entropy(nn.Identity(), (logits, torch.tensor([1, -1, 1])))
