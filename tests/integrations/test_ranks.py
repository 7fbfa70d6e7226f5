import torch
from torch.utils.data import DataLoader, DistributedSampler

import lpk
from lpk import influence
from lpk._run.selection import early_row
from tests.comparing import mishaps
from tests.integrations import classifier, ranks
from tests.integrations.lightning_program import schedule
from tests.models import cross_entropy
from tests.processes import on_two_ranks


def assert_same(run, expected):
    assert run.verify().passed
    for name in ("contributions", "parts", "other", "unattributed", "kernel", "self_influence", "times_seen"):
        torch.testing.assert_close(getattr(run, name), getattr(expected, name), rtol=1e-8, atol=1e-11)
    torch.testing.assert_close(vars(run.history), vars(expected.history), rtol=1e-8, atol=1e-11)
    for own in (influence.label_errors, lambda each: early_row(each, 0, "output")):
        torch.testing.assert_close(own(run), own(expected), rtol=1e-8, atol=1e-11)
    if mishaps(run):  # about the head's shares, which have no positions
        torch.testing.assert_close(*([each.tokens(i) for i in range(11)] for each in (run, expected)))


class BothRanks(DistributedSampler):
    """The two ranks' samples in turn, which makes the same global batches."""

    def __iter__(self):
        orders = []
        for self.rank in (0, 1):  # noqa: B020
            orders.append(list(super().__iter__()))
        return (index for pair in zip(*orders, strict=True) for index in pair)


def test_two_ranks_match_one_process(tmp_path):
    on_two_ranks(ranks.main, tmp_path)
    for name in ranks.SCENARIOS:
        run, (model, dataset, probes) = lpk.load(tmp_path / f"{name}-0"), ranks.problem(name)
        assert_same(lpk.load(tmp_path / f"{name}-1"), run)
        assert name != "tokens" or run.tokens(10).shape == (3, 5) and run.notes
        assert_same(lpk.replay(tmp_path / name, model, cross_entropy, probes), run)
        if name != "batch_norm":  # each rank has statistics of its own, so one process trains differently
            assert_same(run, ranks.train(name, model, DataLoader(dataset, 4, sampler=BothRanks(dataset, 2, 0)), probes))
    (model, _, probes), run = ranks.problem("batch_norm"), lpk.load(tmp_path / "batch_norm-0")
    torch.testing.assert_close(
        lpk.replay(tmp_path / "batches", model, cross_entropy, probes).contributions, run.contributions
    )
    again = lpk.removal.retrain(tmp_path / "batches", model, cross_entropy)
    torch.testing.assert_close(again.state_dict(), torch.load(tmp_path / "trained"))
    windows = zip(*(torch.load(tmp_path / f"windows-{rank}") for rank in (0, 1)), strict=True)
    expected = classifier.plain_run([first + second for first, second in windows], 2, schedule=schedule)
    classifier.assert_agree(lpk.load(tmp_path / "lightning"), expected)
