import importlib
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import lpk
from tests import reference
from tests.integrations import classifier, spawned
from tests.integrations.lightning_program import callback, loss_fn, program, schedule
from tests.processes import FORK, run_to_the_end

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*lightning", "ignore::FutureWarning")


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_it_matches_a_plain_loop_and_changes_nothing(name, tmp_path):
    pl, Module, data, trainer = program(name)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2, "val_check_interval": 1}
    logger = pl.loggers.CSVLogger(tmp_path)
    trainer(tracking := callback(), logger=logger, **options).fit(tracked := Module(), data)
    trainer(**options).fit(untracked := Module(), data)
    assert torch.equal(reference.flat(tracked.parameters()), reference.flat(untracked.parameters()))
    run = tracking.result()
    classifier.assert_agree(run, classifier.plain_run(untracked.windows.values(), 2, 0.2, schedule))
    header, *_, last = (line.split(",") for line in open(f"{logger.log_dir}/metrics.csv").read().split())  # noqa: SIM115
    logged = dict(zip(header, last, strict=True))
    assert float(logged["lpk/bound"]) == pytest.approx(run.bound().value)
    assert float(logged["lpk/residual"]) == pytest.approx(float(run.verify().residual.norm()), abs=1e-6)


def test_bf16_and_early_stopping():
    pl, Module, data, trainer = program()
    stopping = pl.callbacks.EarlyStopping("validation", min_delta=10, patience=1)
    trainer(tracking := callback(quadrature="adaptive"), stopping, precision="bf16-mixed").fit(Module(), data)
    run = tracking.result()
    assert run.verify().passed and run.times_seen.tolist() == [2] * 11 and "another loss" not in str(run.bound())


def test_it_resumes_from_the_trainers_checkpoint(tmp_path):
    _, Module, data, trainer = program(shuffle=False)
    trainer(unbroken := callback()).fit(Module(), data)
    (first := trainer(callback(record=tmp_path / "steps"), max_epochs=1)).fit(Module(), data)
    first.save_checkpoint(tmp_path / "last.ckpt")
    resumed = callback(record=tmp_path / "steps")
    trainer(resumed).fit(Module(), data, ckpt_path=tmp_path / "last.ckpt", weights_only=True)
    classifier.assert_agree(resumed.result(), unbroken.result())
    replayed = lpk.replay(tmp_path / "steps", Module(), loss_fn, classifier.data()[1], quadrature="trapezoid")
    classifier.assert_agree(replayed, unbroken.result())


def test_inexact_checkpoints_leave_out_the_waiting_steps(tmp_path):
    _, Module, data, trainer = program(shuffle=False)
    (first := trainer(callback(exact_checkpoints=False), max_epochs=1)).fit(Module(), data)
    first.save_checkpoint(tmp_path / "last.ckpt")
    trainer(resumed := callback()).fit(Module(), data, ckpt_path=tmp_path / "last.ckpt", weights_only=True)
    assert resumed.result().other["earlier_momentum"].all() and not resumed.result().unattributed.any()


def test_what_it_cannot_follow_is_refused_before_the_first_step():
    pl, Module, data, trainer = program()

    class FSDPStrategy(pl.strategies.SingleDeviceStrategy):
        """The real one refuses to run without a GPU."""

    loader = data.train_dataloader()
    for module, loaders, options, message in [
        (Module(), {"a": loader, "b": data.train_dataloader()}, {}, "one training DataLoader"),
        (Module(), loader, {"strategy": FSDPStrategy(), "accelerator": "auto"}, "FSDP splits"),
    ]:
        with pytest.raises(lpk.LPKError, match=message):
            trainer(callback(), **options).fit(module, loaders)
        assert not module.windows and type(loader.batch_sampler) is torch.utils.data.BatchSampler
    with pytest.raises(lpk.LPKError, match="rtoll is not an option"):
        callback(rtoll=1)


@pytest.mark.parametrize(
    ("module", "missing"), [("lightning", ("lightning", "pytorch_lightning")), ("huggingface", ("accelerate",))]
)
def test_a_missing_extra_names_what_to_install(module, missing, monkeypatch):
    monkeypatch.delitem(sys.modules, f"lpk.integrations.{module}", raising=False)
    for name in missing:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=f"pip install .*{missing[0]}"):
        importlib.import_module(f"lpk.integrations.{module}")


def fitted(module, *data, callbacks=(), checkpoint=None, **options):
    """The run, checked against a plain loop over the batches that the module saw."""
    *_, trainer = program()
    trainer(tracking := callback(), *callbacks, **options).fit(module, *data, ckpt_path=checkpoint)
    classifier.assert_agree(tracking.result(), classifier.plain_run(module.windows.values(), schedule=schedule))
    return tracking.result()


@pytest.mark.parametrize("sized", [True, False])
def test_other_passes_over_the_training_loader_change_nothing(sized):
    pl, Module, data, _ = program()
    loader = data.train_dataloader()

    class Unsized:
        def __iter__(self):
            return iter(torch.randperm(11).split(4))

    class Peeking(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            list(trainer.train_dataloader), next(iter(loader))

    if not sized:  # Lightning then fetches ahead
        loader = DataLoader(loader.dataset, batch_sampler=Unsized())
    fitted(Module(), loader, loader, callbacks=[Peeking()], val_check_interval=1, max_steps=8)


def test_a_dataset_that_is_rebuilt_each_epoch_is_noted():
    _, Module, data, _ = program()
    assert (
        "From step 4, the trainer used a new dataset"
        in fitted(Module(), data, reload_dataloaders_every_n_epochs=1).notes[0]
    )


def test_two_manual_steps_on_each_batch():
    _, Module, data, _ = program()

    class Manual(Module):
        def training_step(self, batch, number):
            for _ in range(2):
                self.optimizers().zero_grad()
                self.manual_backward(super().training_step(batch, number)["loss"])
                self.optimizers().step()
                self.lr_schedulers().step()

    (module := Manual()).automatic_optimization = False
    assert fitted(module, data).times_seen.tolist() == [6] * 11


def test_two_optimizers_give_what_one_gives():
    _, Module, data, trainer = program(shuffle=False)

    class One(Module):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    class Two(Module):
        def configure_optimizers(self):
            return [torch.optim.Adam(layer.parameters(), 0.01) for layer in self.net[::2]]

        def training_step(self, batch, number):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, number)["loss"])
            for optimizer in self.optimizers():
                optimizer.step()

    (module := Two()).automatic_optimization = False
    trainer(one := callback()).fit(One(), data), trainer(two := callback()).fit(module, data)
    torch.testing.assert_close(two.result().contributions, one.result().contributions)
    assert two.result().times_seen.tolist() == [3] * 11


@pytest.mark.parametrize("precision", ["64-true", "bf16-true"])
def test_float32_probes_follow_the_trainers_precision(precision):
    _, Module, data, trainer = program()
    trainer(tracking := callback(quadrature="adaptive"), precision=precision).fit(Module(), data)
    run = tracking.result()
    assert run.stopped is None and run.times_seen.tolist() == [3] * 11
    assert run.verify().passed if precision == "64-true" else "half precision" in " ".join(run.notes)


def test_weight_averaging_with_batch_norm():
    pl, Module, data, trainer = program()
    module = Module()
    module.net[1] = torch.nn.BatchNorm1d(6)
    averaging = pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)
    trainer(tracking := callback(quadrature="adaptive"), averaging).fit(module, data)
    run = tracking.result()
    assert run.verify().passed and run.times_seen.tolist() == [3] * 11 and "weight averaging" in run.notes[0]


def test_a_second_fit_with_a_recording_is_refused_before_it_trains(tmp_path):
    _, Module, data, trainer = program()
    tracking = callback(record=tmp_path)
    trainer(tracking, max_epochs=1).fit(Module(), data)
    with pytest.raises(lpk.LPKError, match="holds a recording"):
        trainer(tracking).fit(module := Module(), data)
    assert not module.windows and tracking.result().times_seen.sum() == 11


def test_a_recording_of_batches_with_clipping_and_accumulation(tmp_path):
    _, Module, data, trainer = program()
    tracking = callback(record=tmp_path, record_as="batches")
    trainer(tracking, gradient_clip_val=0.5, accumulate_grad_batches=2).fit(Module(), data)
    replayed = lpk.replay(tmp_path, Module(), loss_fn, classifier.data()[1], quadrature="trapezoid")
    torch.testing.assert_close(replayed.contributions, tracking.result().contributions)


def test_spawned_workers_hand_their_result_over():
    run_to_the_end(FORK.Process(target=spawned.main))


def test_64_true_records_batches_and_makes_new_tensors_as_the_trainer_does(tmp_path):
    _, Module, data, trainer = program()
    module = Module()
    module.net[1].register_forward_hook(lambda _, args, output: output @ torch.eye(6))
    trainer(tracking := callback(record=tmp_path, record_as="batches"), precision="64-true").fit(module, data)
    assert tracking.result().verify().passed and torch.get_default_dtype() == torch.float32
    again = lpk.removal.retrain(tmp_path, Module().double(), loss_fn)
    torch.testing.assert_close(again.state_dict(), module.state_dict(), rtol=0, atol=1e-12)
