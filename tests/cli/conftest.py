import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lpk
from lpk._cli.main import main


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def few_flow_rows(monkeypatch):
    """Each row in the history of the command's flow costs a panel of the solver, however short the time."""
    monkeypatch.setattr("lpk._cli.verifying.checks._FLOW_ROWS", 3)


@pytest.fixture
def blank_figures(monkeypatch):
    """Figures are built but not rendered, which is most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def verify(capfd):
    """Runs `lpk verify --json`, and gives the object, which must be strict JSON and agree with the exit status."""

    def run(*arguments):
        status = main(["verify", "--json", *arguments])
        output = capfd.readouterr()
        result = json.loads(output.out, parse_constant=pytest.fail)
        assert status == (0 if result["passed"] else 1), output.err
        return result

    return run


@pytest.fixture
def refusal(capfd):
    """Runs a command that must be refused in one line, and gives the line."""

    def run(*arguments):
        assert main(arguments) == 2
        output = capfd.readouterr()
        assert output.out == "" and output.err.count("\n") == 1
        return output.err

    return run


@pytest.fixture
def tracked():
    """Makes a run of 12 samples and, by default, 3 probes."""

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def run(steps=4, probes=3, **options):
        model, x, y = nn.Linear(4, 3), torch.randn(12, 4), torch.arange(12) % 3
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        probes = (x[:probes], y[:probes]) if probes else None
        with lpk.Tracker(model, optimizer, loss_fn, probes, num_samples=12, **options) as tracker:
            for _ in range(steps):
                tracker.observe((x, y), range(12))
                optimizer.zero_grad()
                loss_fn(model, (x, y)).mean().backward()
                optimizer.step()
        return tracker.result()

    return run
