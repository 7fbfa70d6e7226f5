import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import lpk
from lpk.integrations import huggingface
from tests import reference
from tests.integrations import classifier
from tests.models import bert, gpt2, next_token_loss, text_class_loss

pytestmark = pytest.mark.filterwarnings("error:The loop trains")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = classifier.network()

    def forward(self, x, labels):
        logits = self.net(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def loss_fn(model, batch):
    return F.cross_entropy(model(**batch)["logits"], batch["labels"], reduction="none")


def arguments(folder, **options):
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 3, "learning_rate": 0.02, "save_strategy": "no"}
    return TrainingArguments(str(folder), disable_tqdm=True, use_cpu=True, **{**defaults, **options})


def classifier_trainer(folder, **options):
    (x, y), probes = classifier.data()
    windows = {}

    class Noting(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if model.training:
                windows.setdefault(self.state.global_step, []).append(classifier.ids_in(inputs["x"]))
            return super().compute_loss(model, inputs, *args, **kwargs)

    dataset, model = [{"x": row, "labels": label} for row, label in zip(x, y, strict=True)], Model()
    optimizers = (classifier.optimizer(model.parameters()), None)
    trainer = Noting(model, arguments(folder, **options), None, dataset, dataset[:3], optimizers=optimizers)
    return trainer, {"x": probes[0], "labels": probes[1]}, windows


def test_it_matches_a_plain_loop_and_changes_nothing(tmp_path):
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_grad_norm": 0.2}
    options |= {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer, probes, _ = classifier_trainer(tmp_path / "a", **options)
    tracking = huggingface.track(trainer, loss_fn, probes, quadrature="trapezoid")
    trainer.train()
    untracked, _, windows = classifier_trainer(tmp_path / "b", **options)
    untracked.train()
    assert torch.equal(reference.flat(trainer.model.parameters()), reference.flat(untracked.model.parameters()))
    classifier.assert_agree(
        tracking.result(), classifier.plain_run(windows.values(), 2, 0.2, lambda step: 1 - step / 6)
    )


@pytest.mark.parametrize("step", [3, 4])
def test_it_resumes_between_epochs_and_within_one(step, tmp_path):
    """Within an epoch, transformers 5.0 goes on in another order than the unbroken run."""
    seen = {}
    for checkpoint in (None, str(tmp_path / f"checkpoint-{step}")):
        trainer, probes, windows = classifier_trainer(tmp_path, save_strategy="steps", save_steps=step, max_grad_norm=0)
        tracking = huggingface.track(trainer, loss_fn, probes, quadrature="trapezoid")
        trainer.train(resume_from_checkpoint=checkpoint)
        seen |= windows
    assert min(windows) == step
    classifier.assert_agree(tracking.result(), classifier.plain_run(seen.values(), schedule=lambda at: 1 - at / 9))


def test_inexact_checkpoints_leave_out_the_waiting_steps(tmp_path):
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        trainer, probes, _ = classifier_trainer(tmp_path, save_strategy="steps", save_steps=2)
        tracking = huggingface.track(trainer, loss_fn, probes, exact_checkpoints=False)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert tracking.result().verify().passed
        assert bool(tracking.result().other["earlier_momentum"].any()) == (checkpoint is not None)


def pad(samples):
    ids = nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    labels = torch.stack([s["labels"] for s in samples]) if "labels" in samples[0] else ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


@pytest.mark.parametrize(
    ("build", "loss", "options"),
    [
        (gpt2, next_token_loss, {"gradient_accumulation_steps": 2}),
        (bert, text_class_loss, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}),
        (bert, text_class_loss, {"bf16": True}),
    ],
)
def test_stock_models_with_default_settings_and_padding(build, loss, options, tmp_path):
    samples = [{"input_ids": torch.randint(1, 11, (3 + i % 5,))} for i in range(14)]
    if build is bert:
        samples = [{**sample, "labels": torch.tensor(i % 3)} for i, sample in enumerate(samples)]
    trainer = Trainer(build(), arguments(tmp_path, learning_rate=0.005, **options), pad, samples[:10])
    tracking = huggingface.track(trainer, loss, pad(samples[10:]))
    trainer.train()
    run = tracking.result()
    assert run.verify().passed, run.verify()
    assert run.times_seen.tolist() == [3] * 10 and not run.unattributed.any()
    assert set(tracking._fit.tracker.parameter_paths().values()) == {"fast"}


def test_an_exception_detaches_and_sharding_is_refused(tmp_path):
    trainer, probes, windows = classifier_trainer(tmp_path)
    tracking = huggingface.track(trainer, loss_fn, probes)
    trainer.model.register_forward_hook(lambda module, *_: {}["stop"] if len(windows) > 2 else None)
    with pytest.raises(KeyError):
        trainer.train()
    assert tracking.result().times_seen.sum() == 8 and not torch.overrides._get_current_function_mode_stack()
    trainer.is_deepspeed_enabled = True
    with pytest.raises(lpk.LPKError, match="DeepSpeed splits.*build_index"):
        huggingface.track(trainer, loss_fn)


def test_a_state_that_cannot_be_saved_does_not_end_training(tmp_path):
    (tmp_path / "checkpoint-3" / "lpk_state.safetensors").mkdir(parents=True)
    trainer, probes, _ = classifier_trainer(tmp_path, save_strategy="epoch")
    tracking = huggingface.track(trainer, loss_fn, probes)
    with pytest.warns(UserWarning, match="missing from this checkpoint: could not write"):
        trainer.train()
    assert tracking.result().verify() and (tmp_path / "checkpoint-6" / "lpk_state.safetensors").is_file()


def test_a_callback_that_reads_the_training_loader_changes_no_id(tmp_path):
    class Peeking(TrainerCallback):
        def on_step_begin(self, args, state, control, train_dataloader, **kwargs):
            next(iter(train_dataloader.base_dataloader))

    trainer, probes, windows = classifier_trainer(tmp_path, gradient_accumulation_steps=3, max_grad_norm=0)
    trainer.add_callback(Peeking())
    tracking = huggingface.track(trainer, loss_fn, probes, quadrature="trapezoid")
    trainer.train()
    classifier.assert_agree(
        tracking.result(), classifier.plain_run(windows.values(), 3, None, lambda step: 1 - step / 3)
    )


def test_the_search_for_a_batch_size_goes_on_when_memory_runs_out(tmp_path):
    def small_only(module, args):
        if len(args[0]) > 3:
            raise RuntimeError("CUDA out of memory.")

    trainer, probes, _ = classifier_trainer(tmp_path, auto_find_batch_size=True)
    trainer.model.net.register_forward_pre_hook(small_only)
    tracking = huggingface.track(trainer, loss_fn, probes, record=tmp_path / "steps")
    with pytest.warns(UserWarning, match="ran out of memory"):
        trainer.train()
    run = tracking.result()
    assert run.verify().passed and run.times_seen.tolist() == [3] * 11
    assert lpk.replay(tmp_path / "steps", Model(), loss_fn, probes).verify().passed


def test_it_logs_and_its_default_clipping_is_retrained(tmp_path):
    def trained(without=(), **options):
        (x, y), probes = classifier.data()
        dataset = [{"x": row, "labels": -100 if i in without else int(y[i])} for i, row in enumerate(x)]

        class Counting(Model):
            def forward(self, x, labels):
                logits = self.net(x)
                return {"loss": F.cross_entropy(logits, labels, reduction="none").mean(), "logits": logits}

        trainer = Trainer(model := Counting(), arguments(tmp_path, max_grad_norm=0.5, logging_steps=4), None, dataset)
        if options:
            huggingface.track(trainer, loss_fn, {"x": probes[0], "labels": probes[1]}, **options)
        trainer.train()
        return model, trainer.state.log_history

    model, logged = trained(record=tmp_path / "run", record_as="batches")
    assert len(logged) == 3 and all({"lpk/bound", "lpk/residual", "lpk/relative_error"} <= own.keys() for own in logged)
    again = lpk.removal.retrain(tmp_path / "run", model, loss_fn, without=[1, 4])
    torch.testing.assert_close(again.state_dict(), trained(without=(1, 4))[0].state_dict())


@pytest.mark.parametrize("training", ["table", "list"])
@pytest.mark.parametrize("kind", ["table", "stream", "list"])
def test_probes_go_through_the_collator_and_the_filter_of_columns(training, kind, tmp_path):
    from datasets import Dataset

    rows = [{"input_ids": torch.randint(1, 11, (3 + i % 4,)).tolist(), "label": i % 3, "text": "a"} for i in range(9)]
    forms = {
        "table": Dataset.from_list,
        "stream": lambda own: Dataset.from_list(own).to_iterable_dataset(),
        "list": list,
    }

    def collate(samples):
        assert all("text" not in sample for sample in samples)
        return pad([{"input_ids": torch.tensor(s["input_ids"]), "labels": torch.tensor(s["label"])} for s in samples])

    expected = text_class_loss(
        (model := bert()).eval(), collate([{"input_ids": r["input_ids"], "label": r["label"]} for r in rows[4:]])
    )
    trainer = Trainer(
        model, arguments(tmp_path, max_steps=1, dataloader_drop_last=True), collate, forms[training](rows[:4])
    )
    tracking = huggingface.track(trainer, text_class_loss, forms[kind](rows[4:]))
    trainer.train()
    torch.testing.assert_close(tracking.result().initial_loss, expected.detach().double())


def test_probes_that_the_trainer_could_not_read_are_refused_by_their_cause(tmp_path):
    from datasets import Dataset

    texts = Dataset.from_list([{"text": "a", "labels": 0}] * 2)
    for probes, message in [(texts, "could not be made into batches"), ({"a": texts, "b": texts}, "several data sets")]:
        trainer = Trainer(
            bert(), arguments(tmp_path), pad, [{"input_ids": torch.ones(3).long(), "labels": torch.tensor(0)}]
        )
        huggingface.track(trainer, text_class_loss, probes)
        with pytest.raises(lpk.LPKError, match=message):
            trainer.train()


def test_transformers_before_5_is_refused_by_name(tmp_path, monkeypatch):
    trainer, probes, _ = classifier_trainer(tmp_path)
    monkeypatch.setattr("transformers.__version__", "4.57.6")
    with pytest.raises(lpk.LPKError, match="transformers 5.0 or later, and this is 4.57.6"):
        huggingface.track(trainer, loss_fn, probes)


def test_a_closure_over_the_model_does_not_bring_autocast_back(tmp_path):
    trainer, probes, _ = classifier_trainer(tmp_path, bf16=True, max_steps=2)
    expected = loss_fn(model := trainer.model, probes).detach().double()
    tracking = huggingface.track(trainer, lambda _, batch: loss_fn(model, batch), probes)
    trainer.train()
    torch.testing.assert_close(tracking.result().initial_loss, expected, rtol=0, atol=1e-6)
    assert "_original_forward" in vars(model)
