"""The files that earlier releases wrote still open."""

import math
import shutil
from pathlib import Path

import pytest
import torch

import lpk
from lpk._cli.main import main
from lpk._recording.rerunning.batch_recording import BatchRecording
from lpk._recording.rerunning.outcome import Outcome
from lpk._run.figures import details_of
from lpk._storage import files
from lpk._storage.formats import VERSION, migrated
from lpk._storage.plain import checksum, from_plain
from lpk._tracking.trainer_run import AdaptedTracker
from lpk._tracking.waiting_files import WaitingFiles
from tests.models import Net, cross_entropy, head, mlp
from tests.removal.test_ordinary_models import GROWTH, grow
from tests.training import Experiment, sgd, without_ids

DATA = Path(__file__).parents[1] / "data"
PROBES = torch.arange(-6, 6, dtype=torch.float64).view(3, 4) / 8, torch.arange(3)
FORMATS = [DATA / f"format{version}" for version in range(1, VERSION + 1)]


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_files_of_every_format_open(folder):
    """The fixtures are never made again: every later version has to read them."""
    run = lpk.load(folder / "run.safetensors")
    replayed = lpk.replay(folder / "recording", mlp().double(), cross_entropy, PROBES, quadrature="trapezoid")
    assert run.verify().passed and run.times_seen.sum() == 10 and run.other["weight_decay"].all()
    for name in ("contributions", "kernel", "self_influence", "final_loss"):
        torch.testing.assert_close(getattr(replayed, name), getattr(run, name))
    assert replayed.bound().value == pytest.approx(run.bound().value)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_tracker_state_and_a_search_of_every_format_open(folder, tmp_path):
    model, loader = mlp().double(), torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*PROBES))
    with lpk.Tracker(
        model, torch.optim.AdamW(model.parameters()), cross_entropy, PROBES, quadrature="trapezoid"
    ) as tracker:
        tracker.load_state_dict(torch.load(folder / "state.pt", weights_only=True))
    torch.testing.assert_close(tracker.result().contributions, lpk.load(folder / "run.safetensors").contributions)
    (checkpoint := tmp_path / "search").write_bytes((folder / "search.safetensors").read_bytes())
    never_built = {"mlp": lambda: pytest.fail("the stored score was not used")}
    ranking = lpk.nas.search(never_built, cross_entropy, loader, optimizer=sgd, checkpoint=checkpoint)
    assert ranking.scores["mlp"].parameters == 51


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_parts_of_every_format_open_and_training_goes_on(folder):
    run, experiment = lpk.load(folder / "run.safetensors"), Experiment(probes=PROBES)
    parts = ["rest"] if folder in FORMATS[:2] else ["output", "rest"]
    loop = experiment.start()
    loop.optimizer = torch.optim.AdamW(loop.model.parameters())
    with lpk.Tracker(loop.model, loop.optimizer, experiment.loss_fn, PROBES, quadrature="trapezoid") as tracker:
        tracker.load_state_dict(torch.load(folder / "state.pt", weights_only=True))
        loop.step(next(iter(tracker.watch(loop.loader))))
    assert list(run.parts) == list(tracker.result().parts) == list(tracker.result().since(run).parts) == parts


@pytest.mark.parametrize("folder", FORMATS[2:3], ids=lambda folder: folder.name)
def test_tokens_of_every_format_open(folder):
    model, probes = head(torch.nn.Embedding(11, 2), width=8).double(), (torch.arange(8).view(2, 4), torch.arange(2))
    replayed = lpk.replay(folder / "tokens", model, cross_entropy, probes)
    with lpk.Tracker(model, torch.optim.AdamW(model.parameters()), cross_entropy, probes, tokens=True) as tracker:
        tracker.load_state_dict(torch.load(folder / "tokens" / "state.pt", weights_only=True))
    run = lpk.load(folder / "tokens" / "run.safetensors")
    assert run.tokens(1).shape == (2, 4) and run.verify().passed
    for other in (replayed, tracker.result()):
        torch.testing.assert_close([other.tokens(i) for i in range(2)], [run.tokens(i) for i in range(2)])


def normed_experts():
    """Its shares have the forms that came with version 4."""
    norm = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(12, 12, bias=False))
    return Net(
        lambda m, x: m.norm(x.repeat(1, 3) @ m.stack[1])[:, :3], norm=norm, stack=torch.randn(2, 12, 12)
    ).double()


@pytest.mark.parametrize("folder", FORMATS[3:], ids=lambda folder: folder.name)
def test_batches_muon_and_newer_terms_of_every_format_open(folder):
    loss_fn = without_ids(cross_entropy)
    for name, model in (("terms", normed_experts()), ("batches", mlp().double())):
        replayed, run = lpk.replay(folder / name, model, loss_fn, PROBES), lpk.load(folder / name / "run.safetensors")
        torch.testing.assert_close((replayed.contributions, replayed.other), (run.contributions, run.other))
    torch.testing.assert_close(loss_fn(lpk.removal.retrain(folder / name, model, loss_fn), PROBES), run.final_loss)


@pytest.mark.parametrize("folder", FORMATS[4:], ids=lambda folder: folder.name)
def test_a_model_that_grew_opens_in_every_format(folder):
    model = grow("flag", GROWTH["flag"][0]().double())
    replayed = lpk.replay(folder / "grown", model, without_ids(cross_entropy), PROBES)
    torch.testing.assert_close(replayed.contributions, lpk.load(folder / "grown" / "run.safetensors").contributions)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_recording_of_every_format_is_resumed(folder, tmp_path):
    state, model = torch.load(folder / "state.pt", weights_only=True), mlp().double()
    options = {"record": shutil.copytree(folder / "recording", tmp_path / "own"), "if_recorded": "resume"}
    for steps in (5, 4):  # the second time, what the first added is an abandoned course
        optimizer = torch.optim.AdamW(model.parameters())
        with lpk.Tracker(model, optimizer, cross_entropy, PROBES, quadrature="trapezoid", **options) as tracker:
            tracker.load_state_dict(state)
            for _ in range(3, steps):
                tracker.observe(PROBES, range(3))
                optimizer.zero_grad(), cross_entropy(model, PROBES).mean().backward(), optimizer.step()
        replayed = lpk.replay(options["record"], model, cross_entropy, PROBES, quadrature="trapezoid")
        assert len(replayed.history.time) == steps and replayed.stopped is None
        torch.testing.assert_close(replayed.contributions, tracker.result().contributions)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_recording_of_batches_with_a_file_for_each_step_is_resumed(steps, tmp_path):
    """The state is one of today's, for the step that the old recording has reached, as version 4 would store it."""
    folder, loss_fn = shutil.copytree(FORMATS[3] / "batches", tmp_path / "own"), without_ids(cross_entropy)
    recording = BatchRecording.opened(folder, mlp().double(), loss_fn, None, None)
    recording.load(0), recording.rerun.prepare(recording.reader.step(1))
    model, (optimizer,) = recording.rerun.module, recording.rerun.optimizers
    with lpk.Tracker(model, optimizer, loss_fn, num_samples=recording.samples) as tracker:
        for _, step in recording.steps(0, steps):
            Outcome.of(recording.rerun, step, tracker.observe)
    (own,) = (state := tracker.state_dict())["ranks"]
    own["recording"] = recording.reader.start["token"]
    table = own["accounts"]["totals"]["per_sample"]
    table["values"] = table["values"][:, :3]
    state |= {"version": 4, "checksum": checksum(state["ranks"])}
    with lpk.Tracker(model, optimizer, loss_fn, record=folder, record_as="batches", if_recorded="resume") as tracker:
        tracker.load_state_dict(state)
        tracker.observe(PROBES, range(3))
        optimizer.zero_grad(), loss_fn(model, PROBES).mean().backward(), optimizer.step()
    torch.testing.assert_close(lpk.removal.retrain(folder, model, loss_fn).state_dict(), model.state_dict())
    assert len(list(folder.glob("step-*"))) == steps and (folder / f"steps-{steps + 1:08d}.lpk").exists()


@pytest.mark.parametrize("name", ["step-00000002.safetensors", "step-00000003.safetensors"])
def test_a_step_that_is_missing_from_a_file_for_each_is_named(name, tmp_path):
    (shutil.copytree(FORMATS[3] / "batches", tmp_path / "own") / name).unlink()
    with pytest.raises(lpk.LPKError, match=f"{name} is missing"):
        lpk.removal.retrain(tmp_path / "own", mlp().double(), without_ids(cross_entropy))


def test_a_damaged_step_in_a_file_of_its_own_is_named(tmp_path):
    folder = shutil.copytree(FORMATS[3] / "recording", tmp_path / "own")
    (folder / "step-00000003.safetensors").write_bytes(b"junk")
    with pytest.raises(lpk.LPKError, match="step-00000003.* is truncated"):
        lpk.replay(folder, mlp().double(), cross_entropy, PROBES)


@pytest.mark.parametrize("folder", FORMATS[4:], ids=lambda folder: folder.name)
def test_waiting_steps_beside_a_checkpoint_open_in_every_format(folder):
    model, state = mlp().double(), files.read(folder / "beside" / "state.safetensors", "tracker state", as_plain=True)
    with AdaptedTracker(
        model, torch.optim.AdamW(model.parameters()), cross_entropy, PROBES, memory_budget=16_000
    ) as tracker:
        tracker.start(math.inf, state, WaitingFiles(folder / "beside"))
    assert tracker.state_dict()["ranks"][0]["accounts"]["probes"]["window"]["halves"][1]["items"]
    torch.testing.assert_close(
        tracker.result().contributions, lpk.load(folder / "beside" / "run.safetensors").contributions
    )


def index_in(folder):
    """Its model is large enough to be folded, and its checkpoints lie beside it."""
    model, data = head(torch.nn.Linear(4, 40), torch.nn.Linear(40, 40), width=40), [torch.arange(40).view(10, 4) / 32]
    data.append(torch.arange(10) % 3)
    options = {"checkpoints": folder / "checkpoints", "folder": folder / "index", "memory_budget": 200_000}
    return lpk.build_index(model, cross_entropy, data, width=1024, **options)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("folder", FORMATS[4:], ids=lambda folder: folder.name)
def test_an_index_of_every_format_answers_as_it_did_also_when_it_is_finished_now(folder, tmp_path):
    saved, own = lpk.load(folder / "scores.safetensors"), shutil.copytree(folder / "indexed", tmp_path / "own")
    for lost in ("nothing", "lpk-shard-000001.safetensors", "lpk-inverse-000000.safetensors"):
        (own / "index" / lost).unlink(missing_ok=True)
        scores = index_in(own).query((PROBES[0].float(), PROBES[1]), by="removal", top=2)
        assert torch.equal(scores.samples, saved.samples)
        torch.testing.assert_close(scores.values, saved.values, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("folder", FORMATS[4:], ids=lambda folder: folder.name)
def test_effects_of_every_format_open(folder):
    saved = lpk.load(folder / "effects.safetensors")
    effects = lpk.removal.effects(
        folder / "batches", mlp().double(), without_ids(cross_entropy), PROBES, measure=cross_entropy
    )
    torch.testing.assert_close(saved.if_removed, effects.if_removed)
    torch.testing.assert_close(saved.check.retrained, effects.verify(subsets=4, fraction=0.2).retrained)


@pytest.mark.parametrize("folder", FORMATS[4:], ids=lambda folder: folder.name)
def test_early_credit_and_the_commands_list_of_labels_open_in_every_format(folder, tmp_path):
    assert "first 4 steps" in lpk.influence.explain(lpk.load(folder / "beside" / "run.safetensors"), 0).warnings[0]
    assert main(["report", str(folder / "command.safetensors"), "--out", str(tmp_path)]) == 0
    assert (tmp_path / "command-labels.csv").read_text("utf-8").splitlines()[1].startswith('9,"n9","low","high",')


def test_a_run_of_the_command_from_version_4_has_no_list_of_labels():
    plain = files.read(FORMATS[4] / "command.safetensors", "run", as_plain=True)
    del plain["_details"]["source"]["label_check"], plain["_details"]["loss_sums"], plain["_details"]["early_credit"]
    source = details_of(from_plain(migrated("run", 4, plain))).source
    assert source.total == 12 and source.label_check is None
