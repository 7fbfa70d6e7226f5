"""A recording's files are one whole: they serve together, and one that is missing or foreign is named."""

import shutil
import warnings

import pytest
import torch

import lpk
from lpk._recording import step_log
from lpk.removal import retrain
from tests.models import floats, mlp
from tests.removal.loops import everything_in
from tests.removal.scripts import Script
from tests.training import sgd

STEPS = 7


@pytest.fixture(params=["batches", "shares"])
def script(request, tmp_path, monkeypatch):
    """Has recordings "own" and "other" beside each other, each with its steps in three or more files."""
    monkeypatch.setattr(step_log, "_FILE_BYTES", 14000 if request.param == "batches" else 8000)
    for name in ("other", "own"):
        made = Script(steps=STEPS)
        made.folder = tmp_path / name
        made.train(record=made.folder, record_as=request.param)
    assert 3 <= len(logs(made)) < STEPS
    return made


def logs(script):
    return sorted(script.folder.glob("steps-*"))


def replayed(script):
    return lpk.replay(*script.arguments(), script.probes, quadrature="trapezoid", progress=False)


def assert_ends_after(script, steps):
    run, expected = replayed(script), script.train(steps=steps).eval()
    torch.testing.assert_close(run.final_loss, script.loss_fn(expected, script.probes).detach())
    assert len(run.history.time) == steps and (run.stopped is None) == (steps == STEPS)
    return run


def test_the_steps_are_in_few_files(tmp_path):
    Script(steps=40).record(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"start.safetensors", "steps-00000001.lpk", "end.safetensors"}


def test_each_file_is_named_if_it_is_missing_or_foreign(script):
    assert_ends_after(script, STEPS)
    for path in list(script.folder.iterdir()):
        content = path.read_bytes()
        path.unlink()
        with pytest.raises(lpk.LPKError, match=f"{path.name} is missing"):
            replayed(script)
        shutil.copy(script.folder.with_name("other") / path.name, path)
        with pytest.raises(lpk.LPKError, match=f"(?=.*{path.name}).*of another recording"):
            replayed(script)
        path.write_bytes(content)


def test_swapped_and_stray_files_are_named(script):
    first, second, third, *_ = logs(script)
    shutil.copy(second, stray := second.with_name("steps-00000002.lpk"))
    with pytest.raises(lpk.LPKError, match=f"{stray.name} does not belong here"):
        replayed(script)
    third.replace(second), stray.replace(third)
    with pytest.raises(lpk.LPKError, match=f"{second.name} has step"):
        replayed(script)


def test_a_file_or_a_state_of_a_course_that_was_abandoned_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(step_log, "_FILE_BYTES", 1)
    model, loss_fn, last = mlp().double(), Script.loss_fn, tmp_path / "steps-00000003.lpk"

    def states_of_steps(steps, state=None):
        optimizer, states = sgd(model.parameters()), []
        with lpk.Tracker(model, optimizer, loss_fn, record=tmp_path, if_recorded="resume") as tracker:
            if state:
                tracker.load_state_dict(state)
            for _ in range(steps):
                tracker.observe(batch := floats(4)(4), range(4))
                optimizer.zero_grad(), loss_fn(model, batch).mean().backward(), optimizer.step()
                states.append(tracker.state_dict())
        return states

    (first, second, _), abandoned = states_of_steps(3), last.read_bytes()
    states_of_steps(2, first)
    with pytest.raises(lpk.LPKError, match="Step 2 in .* is not this state's"):
        states_of_steps(1, second)
    assert len(lpk.replay(tmp_path, model, loss_fn, floats(4)(2)).history.time) == 3
    last.write_bytes(abandoned)
    with pytest.raises(lpk.LPKError, match="steps-00000003.lpk does not follow .*another course"):
        lpk.replay(tmp_path, model, loss_fn, floats(4)(2))


def test_a_last_file_that_is_cut_anywhere_serves_its_whole_steps(script):
    last = logs(script)[-1]
    content, earlier = last.read_bytes(), int(last.stem.split("-")[1]) - 1
    last.write_bytes(content[:500])
    with pytest.raises(lpk.LPKError, match=f"{last.name} is truncated"):
        replayed(script)
    (script.folder / "end.safetensors").rename(script.folder / "kept")
    (script.folder / "unfinished").touch()
    for size in (0, 30, 500):  # as a kill leaves it
        last.write_bytes(content[:size])
        assert f"cut short after {earlier} steps" in assert_ends_after(script, earlier).stopped


def test_a_closed_recording_that_was_copied_in_part_says_so(tmp_path):
    script = Script(steps=STEPS).record(tmp_path)
    (log,) = logs(script)
    log.write_bytes(log.read_bytes()[: log.stat().st_size // 2])
    with pytest.warns(UserWarning, match=f"cut short after 3 of 7 steps: .*{log.name} is truncated"):
        assert torch.equal(everything_in(retrain(*script.arguments())), everything_in(script.train(steps=3)))


def test_a_truncated_file_in_the_middle_is_named(script):
    middle = logs(script)[1]
    middle.write_bytes(middle.read_bytes()[:-1])
    with pytest.raises(lpk.LPKError, match=f"{middle.name} is truncated"):
        replayed(script)


def test_a_last_step_whose_data_never_reached_the_disk_is_left_out(tmp_path):
    script = Script(steps=STEPS)
    script.folder = tmp_path
    script.train(record=tmp_path)
    (log,) = logs(script)
    log.write_bytes(log.read_bytes()[:-100] + bytes(100))
    with pytest.raises(lpk.LPKError, match=f"{log.name} is damaged: its step 7"):
        replayed(script)
    (tmp_path / "end.safetensors").replace(tmp_path / "kept"), (tmp_path / "unfinished").touch()
    assert_ends_after(script, STEPS - 1)


@pytest.mark.parametrize("width", [4, 2**17])
def test_a_large_growth_is_told_at_the_first_step(width, tmp_path):
    def loss_fn(model, batch):
        return Script.loss_fn(model, (batch[0][:, :4], batch[1]))

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        Script(loss_fn=loss_fn, steps=5, data=floats(width)(20)).record(tmp_path)
    size = sum(path.stat().st_size for path in tmp_path.iterdir()) / 2**20
    assert len(said) == (width > 4)
    assert all(f"will grow by about {size:.1f} MiB every 5 steps" in str(own.message) for own in said)
