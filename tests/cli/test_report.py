import base64
import csv
from html.parser import HTMLParser
from pathlib import Path

import pytest

import lpk
from lpk._cli.main import main
from tests.index.problems import Problem
from tests.models import cross_entropy


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if text.strip() and self.lasttag not in ("style", "title"):
            self.texts.append(text)

    def after(self, text, count):
        start = self.texts.index(text) + 1
        return self.texts[start : start + count]


def test_the_page_is_whole_and_users_words_stay_text(tracked):
    run = tracked()
    run.save("a&lt.safetensors")
    names = [f'<script src="x{i}.js">é</script>' for i in range(12)]
    labels = ["<b>", r"$\nope{$"] * 6
    Path("names").write_text("\r\n".join(names) + "\r\n\r\n", encoding="utf-8-sig", newline="")
    Path("labels").write_text("\n".join(labels))
    Path("three").write_text("\n".join(labels[:3]))
    options = ["--names=names", "--labels=labels", "--probe-names=three", "--probe-labels=three"]
    assert main(["report", "a&lt.safetensors", *options]) == 0

    page = Page("a&lt.html")
    sections = ["Equivalence passed", "Ledger", "Bound", "Figures", "Top samples", "Labels to check"]
    assert page.texts[0] == sections[0] and [text for text in page.texts if text in sections] == sections
    assert any(text.startswith("a&lt.safetensors") for text in page.texts)
    means = run.contributions.mean(0)
    output = run.parts["output"].mean(0)
    for caption, sample in (("Towards the label", int(output.argmin())), ("Against the label", int(output.argmax()))):
        assert page.after(caption, 8)[4:] == [str(sample), names[sample], labels[sample], f"{output[sample]:+.4g}"]
    assert "Ranked by the output part." in page.texts
    assert set(lpk.influence.explain(run, None).warnings) <= set(page.texts)
    assert f"{means[::2].sum():+.4g}" in page.texts
    assert not {"script", "b", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert [base64.b64decode(source.removeprefix("data:image/png;base64,"))[1:4] for source in sources] == [b"PNG"] * 5


@pytest.mark.usefixtures("blank_figures")
def test_a_failed_run_leads_with_its_cause(tracked):
    run = tracked(quadrature="left", kernel="none", probes=1)
    run.save("run")
    assert main(["report", "run", "--out", "new/page.html"]) == 0
    texts = Page("new/page.html").texts
    assert texts[0] == "Equivalence FAILED" and texts[2] == f"Cause: {run.verify().cause}"


def test_a_run_with_no_probes_and_no_steps_is_not_called_verified(tracked):
    tracked(probes=0, steps=0).save("run")
    assert main(["report", "run", "--out", "folder"]) == 0
    assert Page("folder/run.html").texts[0] == "Not verified"


@pytest.mark.parametrize("top", [None, 2])
def test_scores_are_reported_as_estimates(top, refusal, capfd):
    problem = Problem.of(samples=12)
    (scores := problem.index().query(problem.probes, top=top)).save("scores")
    Path("names").write_text("\n".join(names := [f"=<b>{i}" for i in range(12)]))
    assert main(["report", "scores", "--names=names", "--labels=names", "--csv=scores.csv"]) == 0
    page, rows = Page("scores.html"), list(csv.DictReader(Path("scores.csv").read_text("utf-8-sig").splitlines()))
    assert page.texts[0] == "Estimates from 2 checkpoints" and "do not add up" in page.texts[1]
    worst = int(cross_entropy(problem.at(1), problem.probes).argmax())
    shown = scores.values.mean(0) if top is None else scores.values[worst]
    first = int(scores.samples[worst, shown.argmax()])
    assert page.after("Towards the label", 8)[4:] == [str(first), names[first], names[first], f"{shown.max():+.4g}"]
    assert "b" not in {tag for tag, _ in page.tags} and all(row["name"] == f"'=<b>{row['sample']}" for row in rows)
    if top is None:
        assert [float(row["mean_estimated_alignment"]) for row in rows] == shown.tolist()
    else:
        own = [(int(row["sample"]), float(row["estimated_alignment"])) for row in rows if row["probe"] == str(worst)]
        assert own == list(zip(scores.samples[worst].tolist(), shown.tolist(), strict=True))
    capfd.readouterr()
    assert "no ledger to check" in refusal("verify", "scores")
    assert "build_index" in refusal("report", ".")


def test_effects_are_reported_with_their_check():
    effects = lpk.load(path := Path(__file__).parents[1] / "data" / "format5" / "effects.safetensors")
    assert main(["report", str(path), "--out=page.html", "--csv=effects.csv"]) == 0
    page, mean = Page("page.html"), effects.if_removed.mean(0)
    assert page.texts[0] == "Predicted effects of removal" and f"{effects.check.correlation:.2f}" in page.texts[1]
    assert page.after("Against the label", 4)[2:] == [str(int(mean.argmin())), f"{mean.min():+.4g}"]
    rows = csv.DictReader(Path("effects.csv").read_text("utf-8-sig").splitlines())
    assert [float(row["mean_if_removed"]) for row in rows] == mean.tolist()


def test_refusals(refusal, tracked):
    tracked().save("run")
    Path("long").write_text("name\n" * 13)
    Path("binary").write_bytes(b"\xff\xfe")
    assert "has 13 lines" in refusal("report", "run", "--names", "long")
    assert "UTF-8" in refusal("report", "run", "--labels", "binary")
    Path("run").rename("run.html")
    assert "would replace" in refusal("report", "run.html")


def test_the_folder_of_lpk_verify_names_a_run(tmp_path, capfd):
    (tmp_path / "sgd.safetensors").touch()
    assert main(["report", str(tmp_path)]) == 2 and "such as" in capfd.readouterr().err
