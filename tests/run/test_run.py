import dataclasses
import math
import multiprocessing
import os
import random
import signal
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

import lpk
from lpk._storage import files
from lpk._storage.formats import VERSION
from tests.models import Net, cross_entropy, head, mlp
from tests.training import Experiment, adam, sgd, without_ids

DATA = Path(__file__).parents[1] / "data"
PROBES = torch.arange(-6, 6, dtype=torch.float64).view(3, 4) / 8, torch.arange(3)


@pytest.fixture
def run():
    return Experiment(optimizer=adam).tracked(kernel="history")


@pytest.mark.parametrize("damage", [0.05, math.nan, math.inf])
def test_one_corrupted_entry_fails_verification(run, damage):
    assert run.verify()
    run.contributions[1, 4] += damage
    verification = run.verify()
    assert not verification and "altered" in verification.cause and "worst probe, 1" in str(verification)


def test_unattributed_counts_as_error(run):
    moved = run.contributions[:, 0].clone()
    run.contributions[:, 0] = 0
    verification = dataclasses.replace(run, unattributed=moved).verify()
    assert not verification.passed and "unattributed" in verification.cause


def test_a_loss_that_barely_moves_passes_on_the_rounding_floor():
    x, y = torch.randn(8, 4), torch.randint(3, (8,))
    experiment = Experiment(optimizer=lambda p: torch.optim.SGD(p, 1e-8), model=mlp(), data=(x, y), probes=(x, y))
    verification = experiment.tracked().verify()
    assert verification.passed and verification.relative_error > 1e-2 and "barely moved" in str(verification)


def test_the_bound_shows_its_parts():
    run = (experiment := Experiment(optimizer=adam)).tracked()
    bound = run.bound(delta=0.05)
    assert bound.confidence == pytest.approx(3 * math.sqrt(math.log(40) / 20))
    complexity = experiment.reference().complexity
    assert bound.value == pytest.approx(2 * complexity + 3 * math.sqrt(math.log(40) / 20), rel=1e-9)
    assert all(
        word in str(bound) for word in ("vacuous", "estimate", "above 1", "not plain SGD", f"{bound.complexity:.4g}")
    )
    assert "vacuous" not in str(dataclasses.replace(bound, confidence=0.1, complexity=0.1))
    assert repr(run).startswith("Run: 6 steps of Adam, 10 training samples, 3 probes\n  verify(): passed")
    remarks = "an estimate; assumptions not met: 3; vacuous, so try lpk.bounds.chord"
    assert f"bound(): {run.bound().value:.4g} ({remarks})" in run._repr_html_()
    assert len(run.bound().assumptions_not_met) == 3 and "lpk.bounds.chord" in repr(run.bound())
    for options in ({"delta": 1}, {"method": "vc"}):
        with pytest.raises(lpk.LPKError):
            run.bound(**options)


def assert_same(a, b):
    if dataclasses.is_dataclass(a):
        for field in dataclasses.fields(a):
            assert_same(getattr(a, field.name), getattr(b, field.name))
    elif isinstance(a, dict):
        assert list(a) == list(b)
        for key in a:
            assert_same(a[key], b[key])
    else:
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


@pytest.mark.parametrize("kind", ["steps", "no probes", "no steps", "flow"])
def test_a_saved_run_comes_back_whole(run, kind, tmp_path):
    if kind == "flow":
        run = lpk.gradient_flow(mlp().double(), cross_entropy, Experiment().probes, times=[0, 1])
    elif kind != "steps":
        run = Experiment().tracked(probes=None) if kind == "no probes" else Experiment(loop=lambda _: None).tracked()
    run.save(tmp_path / "run")
    assert_same(run, loaded := lpk.load(str(tmp_path / "run")))
    assert repr(loaded) == repr(run) and os.listdir(tmp_path) == ["run"]


def test_files_that_are_not_runs_are_named(run, tmp_path):
    run.save(path := tmp_path / "run")
    content, tensors = path.read_bytes(), safetensors.torch.load_file(path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    torch.save(run, tmp_path / "pickle")
    for damaged, message in [
        (content[:-9], "truncated"),
        (b"", "truncated"),
        ((tmp_path / "pickle").read_bytes(), "not an lpk run"),
        (safetensors.torch.save(tensors), "safetensors file, but not an lpk run"),
        (safetensors.torch.save(tensors, metadata | {"version": "99"}), "version 99.*Upgrade"),
        (safetensors.torch.save(tensors | {"0": torch.zeros(99)}, metadata), "checksum"),
        (safetensors.torch.save(tensors, metadata | {"content": '{"@type": "os"}'}), "damaged"),
    ]:
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(lpk.LPKError, match=message):
            lpk.load(tmp_path / "damaged")
    for part in ({"kernel": torch.ones(3)}, {"_details": dataclasses.replace(run._details, notes=None)}):
        dataclasses.replace(run, **part).save(path)
        with pytest.raises(lpk.LPKError, match="damaged"):
            lpk.load(path)
    with pytest.raises(lpk.LPKError, match="does not exist"):
        lpk.load(tmp_path / "missing")
    with pytest.raises(lpk.LPKError, match="Could not write"):
        run.save(tmp_path / "missing" / "run")


def test_a_process_killed_while_saving_leaves_the_old_file(run, tmp_path):
    def save_and_die():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        dataclasses.replace(run, kernel=None).save(tmp_path / "run")

    run.save(tmp_path / "run")
    process = multiprocessing.get_context("fork").Process(target=save_and_die)
    process.start(), process.join()
    assert process.exitcode == -signal.SIGKILL
    assert_same(run, lpk.load(tmp_path / "run"))
    assert len(list(tmp_path.iterdir())) == 2
    run.save(tmp_path / "run")
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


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


def test_a_flipped_bit_is_refused_or_changes_nothing(tmp_path):
    experiment = Experiment(optimizer=adam, samples=4)
    run = experiment.tracked(record=tmp_path)
    run.save(tmp_path / "run")

    def replayed():
        return lpk.replay(tmp_path, mlp().double(), cross_entropy, experiment.probes, progress=False)

    readers = {"run": lambda: lpk.load(tmp_path / "run"), "start.safetensors": replayed}
    for name, read in (readers | {"step-00000001.safetensors": replayed}).items():
        content, expected, refused = (tmp_path / name).read_bytes(), read(), 0
        for bit in random.Random(0).sample(range(8 * len(content)), 60):
            damaged = bytearray(content)
            damaged[bit // 8] ^= 1 << bit % 8
            (tmp_path / name).write_bytes(damaged)
            try:
                assert_same(read(), expected)
            except lpk.LPKError:
                refused += 1
        (tmp_path / name).write_bytes(content)
        assert refused > 55

    state = experiment.last.tracker.state_dict()
    state["ranks"][0]["accounts"]["snapshot"]["weights"]["0.bias"].view(torch.uint8)[0] ^= 1
    with pytest.raises(lpk.LPKError, match="checksum"):
        experiment.last.tracker.load_state_dict(state)


@pytest.mark.parametrize("count", [0, 5000])
def test_the_header_of_a_file_does_not_grow_with_its_tensors(count, tmp_path):
    tensors = [torch.full((number % 3,), number) for number in range(count)]
    files.write(tmp_path / "state", "tracker state", tensors)
    assert int.from_bytes((tmp_path / "state").read_bytes()[:8], "little") < 300
    torch.testing.assert_close(files.read(tmp_path / "state", "tracker state"), tensors)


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
