"""Checkpoints whose waiting steps exceed the budget, under both trainers."""

import shutil
import warnings
from collections import namedtuple

import pytest
from torch import nn
from transformers import Trainer

import lpk
from lpk.integrations import huggingface
from tests.integrations import classifier, lightning_program
from tests.integrations.test_huggingface import Model, arguments, classifier_trainer, loss_fn
from tests.path.test_footprint import MIB, peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*lightning", "ignore::FutureWarning")
SMALL = {"memory_budget": 12_000, "quadrature": "trapezoid"}


def hugging_face(folder, resume=False, keep=None, **options):
    """Three epochs with a checkpoint after each, or the last two of them."""
    trainer, probes, _ = classifier_trainer(folder, save_strategy="epoch", save_total_limit=keep)
    tracking = huggingface.track(trainer, loss_fn, probes, **SMALL | options)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3") if resume else None)
    return tracking.result()


def lightning(folder, resume=False, keep=None, **options):
    pl, Module, data, trainer = lightning_program.program(shuffle=False)
    saving = pl.callbacks.ModelCheckpoint(
        folder, "checkpoint-{step}", save_top_k=keep or -1, auto_insert_metric_name=False
    )
    tracking, start = lightning_program.callback(**SMALL | options), folder / "checkpoint-3.ckpt" if resume else None
    trainer(tracking, saving, enable_checkpointing=True).fit(Module(), data, ckpt_path=start, weights_only=True)
    return tracking.result()


both = pytest.mark.parametrize("train", [hugging_face, lightning])


def waiting_files(folder, step="*"):
    return sorted(
        path
        for path in folder.rglob("*.steps")
        if path.relative_to(folder).parts[0].startswith(f"checkpoint-{step}".rstrip("*"))
    )


@both
def test_a_resumed_run_is_exact_also_from_a_moved_folder(train, tmp_path):
    unbroken = train(tmp_path / "first")
    assert len(waiting_files(moved := (tmp_path / "first").rename(tmp_path / "moved"))) == 3
    classifier.assert_agree(resumed := train(moved, resume=True), unbroken)
    assert not resumed.other["earlier_momentum"].any()


@both
def test_the_files_go_with_their_checkpoint_and_a_small_state_has_none(train, tmp_path):
    train(tmp_path / "rotated", keep=1)
    assert waiting_files(tmp_path / "rotated") == waiting_files(tmp_path / "rotated", 9) != []
    assert all(path.name.startswith("checkpoint-9") for path in (tmp_path / "rotated").iterdir())
    train(tmp_path / "small", memory_budget=None)
    assert not waiting_files(tmp_path / "small")


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def with_a_flipped_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("train", "harm", "cause"),
    [
        (hugging_face, lambda path: shutil.rmtree(path.parent), "No such file"),
        (lightning, lambda path: path.unlink(), "No such file"),
        (hugging_face, cut_short, "damaged"),
        (lightning, with_a_flipped_bit, "damaged"),
        (hugging_face, lambda path: shutil.copy(waiting_files(path.parents[2], 6)[0], path), "damaged"),
    ],
)
def test_without_its_files_a_checkpoint_resumes_as_an_inexact_one(train, harm, cause, tmp_path):
    train(tmp_path / "exact"), train(tmp_path / "inexact", exact_checkpoints=False)
    harm(*waiting_files(tmp_path / "exact", 3))
    with pytest.warns(UserWarning, match=f"goes on without the steps.*{cause}"):
        resumed = train(tmp_path / "exact", resume=True)
    classifier.assert_agree(resumed, train(tmp_path / "inexact", resume=True))
    assert resumed.other["earlier_momentum"].all()


@pytest.mark.parametrize(("train", "is_foreseen"), [(hugging_face, True), (lightning, False)])
def test_a_full_disk_makes_an_inexact_checkpoint(train, is_foreseen, tmp_path, monkeypatch):
    usage = shutil.disk_usage

    def no_room(folder):
        return namedtuple("Usage", "free")(1000) if str(tmp_path) in str(folder) else usage(folder)

    def failing(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="lacks the steps.*(of disk|No space)"):
        patch.setattr("shutil.disk_usage", no_room) if is_foreseen else patch.setattr("os.fsync", failing)
        unbroken = train(tmp_path)
    assert unbroken.verify().passed and not unbroken.other["earlier_momentum"].any() and not waiting_files(tmp_path)
    resumed = train(tmp_path, resume=True)
    assert resumed.verify().passed and resumed.other["earlier_momentum"].all()


def test_lightning_replaces_the_files_after_fit_and_follows_a_link(tmp_path):
    _, Module, data, trainer = lightning_program.program(shuffle=False)
    (first := trainer(tracking := lightning_program.callback(**SMALL), max_epochs=1)).fit(Module(), data)
    for _ in range(2):
        first.save_checkpoint(tmp_path / "checkpoint-last.ckpt")
    assert len(waiting_files(tmp_path)) == 1
    (tmp_path / "checkpoint-3.ckpt").symlink_to(tmp_path / "checkpoint-last.ckpt")
    classifier.assert_agree(lightning(tmp_path, resume=True), lightning(tmp_path / "unbroken"))
    first.save_checkpoint(tmp_path / "checkpoint-last.ckpt", weights_only=True)
    assert not (tmp_path / "checkpoint-last.ckpt.lpk").exists()

    model = Module()  # the callback's own state has no path to go beside, and is whole
    with lpk.Tracker(
        model, classifier.optimizer(model.parameters()), lightning_program.loss_fn, classifier.data()[1], **SMALL
    ) as plain:
        plain.load_state_dict(tracking.state_dict())
    assert plain.state_dict()["checksum"] == tracking.state_dict()["checksum"]


def wide_trainer(folder, steps, **options):
    model, ((x, y), probes) = Model(), classifier.data()
    model.net = nn.Sequential(nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 3))
    samples = [{"x": row, "labels": label} for row, label in zip(x, y, strict=True)]
    trainer = Trainer(model, arguments(folder, max_steps=steps, save_strategy="steps", save_steps=30), None, samples)
    probes = {"x": probes[0], "labels": probes[1]}
    return trainer, huggingface.track(
        trainer, loss_fn, probes, quadrature="trapezoid", memory_budget=MIB // 2, **options
    )


def test_saving_and_resuming_stay_within_the_budget_and_the_warning_knows_the_length(tmp_path, monkeypatch):
    monkeypatch.setattr("lpk._memory.LARGE_DISK", 1)
    trainer, _ = wide_trainer(tmp_path, 30)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    (size,), weights = (
        [p.stat().st_size for p in waiting_files(tmp_path)],
        sum(p.nbytes for p in trainer.model.parameters()),
    )
    (told,) = [
        str(warning.message).split(" MiB is for the steps")[0]
        for warning in caught
        if "expects" in str(warning.message)
    ]
    assert size / MIB == pytest.approx(float(told.split()[-1]), rel=0.2)

    (trainer, tracking), limit = wide_trainer(tmp_path, 31), MIB // 2 + 16 * weights
    assert peak_bytes(lambda: trainer.train(resume_from_checkpoint=True)) < limit < size
    assert tracking.result().times_seen.sum() > 100 and not tracking.result().other["earlier_momentum"].any()


def test_a_finished_job_that_saves_again_keeps_its_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    _, Module, data, trainer = lightning_program.program(shuffle=False)
    for loaded, saved in [
        (None, "~/final.ckpt"),
        ("~/final.ckpt", "~/final.ckpt"),
        ("~/final.ckpt", "~/checkpoint-3.ckpt"),
    ]:
        job = trainer(lightning_program.callback(**SMALL), max_epochs=1)
        job.fit(Module(), data, ckpt_path=loaded, weights_only=True)
        job.save_checkpoint(saved)
    classifier.assert_agree(lightning(tmp_path, resume=True), lightning(tmp_path / "unbroken"))


def test_a_checkpoint_whose_successor_never_lands_keeps_its_files(tmp_path):
    pl, Module, data, trainer = lightning_program.program(shuffle=False)

    class OnlyTheFirst(pl.plugins.io.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *args, **kwargs):
            if checkpoint["global_step"] == 3:
                super().save_checkpoint(checkpoint, *args, **kwargs)

    saving = pl.callbacks.LambdaCallback(
        on_train_epoch_end=lambda own, _: own.save_checkpoint(tmp_path / "checkpoint-3.ckpt")
    )
    plugins = [pl.plugins.io.AsyncCheckpointIO(OnlyTheFirst())]
    trainer(lightning_program.callback(**SMALL), saving, max_epochs=2, plugins=plugins).fit(Module(), data)
    assert not lightning(tmp_path, resume=True).other["earlier_momentum"].any()
