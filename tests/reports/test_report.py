import json
import re
import shutil
import subprocess

import pytest
from helpers import DOMAINS, options_for, read_csv
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ttest_rel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from domaingen.errors import UserError
from domaingen.method import settings_of
from domaingen.reports.comparison import compare
from domaingen.reports.published import ALPHA_ROWS, TABLES
from domaingen.reports.records import Record, read_records, write_records
from domaingen.reports.tables import Row, Table, as_latex, as_markdown
from domaingen.storage import as_cell
from report import report, write_tables
from simulation import objectives

PACS = ("art_painting", "cartoon", "photo", "sketch")


def record(method, target, seed, test_acc, n_train=7478, backbone="resnet18", data_hash="abc", **overrides):
    settings = settings_of(options_for(method, "pacs", 227, backbone=backbone, **overrides))
    config = {"dataset": "pacs", "method": method, **settings, "target": target, "seed": seed}
    result = {key: config[key] for key in ("dataset", "method", "target", "seed")}
    result |= {"format_version": 1, "test_acc": test_acc, "n_train": n_train, "data_hash": data_hash}
    result |= {"sources": [name for name in PACS if name != target], "config": config, "overrides": overrides}
    return Record(f"{method}-{target}-{seed}", result)


def rows_of(records):
    (comparison,) = compare(records)
    return {row[0]: row[1:] for row in comparison.accuracy().grid()[1:]}


def test_a_table_shows_its_n_and_its_missing_cells():
    rows = rows_of([record("er", "photo", 0, 90), record("er", "photo", 1, 94), record("er", "sketch", 0, 70)])
    assert rows["er (resnet18)"] == [
        "missing",
        "missing",
        "92.00 ± 2.83 (n=2)",
        "70.00 (n=1)",
        "80.00 (n=1), on 2 targets",
    ]
    assert rows["  paper (ER, Table 6)"] == ["80.70", "76.40", "96.65", "71.77", "81.38"]
    assert rows["  gap"] == ["", "", "-4.65", "-1.77", ""]


def test_the_mean_takes_only_seeds_that_have_every_target():
    records = [record("er", target, 0, 80) for target in PACS] + [record("er", "photo", 1, 99)]
    assert rows_of(records)["er (resnet18)"][-1] == "80.00 (n=1)"


def test_different_settings_and_data_are_never_pooled():
    records = [record("er", "photo", 0, 90), record("er", "photo", 1, 80, steps=600), record("er", "photo", 2, 70)]
    records[2]["config"]["precision"] = "bf16"
    labels = [label for label in rows_of(records) if label.startswith("er")]
    assert labels == ["er (resnet18, precision=auto)", "er (resnet18, precision=bf16)", "er (resnet18, steps=600)"]
    assert len(compare([records[0], record("er", "photo", 1, 90, data_hash="changed")])) == 2


@pytest.mark.parametrize("change", [{"steps": 600}, {"n_train": 7489}, {"a1": 0.5}])
def test_the_paper_stands_only_beside_its_own_protocol(change):
    assert list(rows_of([record("er", "photo", 0, 90, **change)]))[1:] == ["  (shortened or off-protocol)"]


def test_table_5_and_the_unweighted_ablation_find_their_figures():
    assert rows_of([record("er", "photo", 0, 90, backbone="alexnet", a2=0.0, a3=0.1)])["  gap"][2] == "+0.32"
    assert (
        "75.58"
        in rows_of([record("er", "photo", 0, 90, backbone="alexnet", class_weights=False)])["  paper (ER, section 3.3)"]
    )


def test_the_published_figures_agree_with_their_published_means():
    for *scores, mean in (*(row for table in TABLES for row in table.rows.values()), *ALPHA_ROWS.values()):
        assert sum(scores) / len(scores) == pytest.approx(mean, abs=0.11)  # the papers' own rounding and slips


def test_an_ablation_meets_the_preset_and_nothing_that_differs_twice():
    variants = [({}, 90), ({"average": 0.0}, 88), ({"average": 0.0, "lr": 0.5}, 10), ({"backbone": "resnet50"}, 93)]
    records = [record("er", "photo", 0, score, recipe="strong", **flags) for flags, score in variants]
    for run in records:
        del run["overrides"]["recipe"]
    assert {row[0]: row[3] for row in compare(records)[0].paired_differences().grid()[1:]} == {
        "er (resnet18, strong) minus er (resnet50, strong)": "-3.00 (n=1)",
        "er (resnet18, strong, average=0.0) minus er (resnet18, strong)": "-2.00 (n=1)",
        "er (resnet18, strong, lr=0.5, average=0.0) minus er (resnet18, strong, average=0.0)": "-78.00 (n=1)",
    }
    assert not [label for label in rows_of(records) if label.startswith(" ")]  # no paper stands beside them


def test_paired_differences_have_students_interval():
    ours, theirs = [91.0, 93.5, 90.25], [90.0, 93.0, 88.0]
    records = [
        record(m, "photo", seed, s)
        for m, scores in (("er", ours), ("deepall", theirs))
        for seed, s in enumerate(scores)
    ]
    records += [record("er", "photo", 7, 50), record("deepall", "photo", 0, 10, steps=5)]  # neither has a partner
    low, high = ttest_rel(ours, theirs).confidence_interval()
    (_, row) = compare(records)[0].paired_differences().grid()
    assert (row[0], row[3]) == ("er (resnet18) minus deepall", f"+1.25 [{low:+.2f}, {high:+.2f}] (n=3)")


def test_an_interval_spans_at_least_one_test_image():
    records = [record(m, t, seed, 99 + (m == "er") / 4) for m in ("er", "deepall") for t in PACS for seed in range(3)]
    for run in records:
        run.result["n_test"] = 400
    (_, row) = compare(records)[0].paired_differences().grid()
    assert (row[1], row[-1]) == ("+0.25 [+0.00, +0.50] (n=3)", "+0.25 [+0.19, +0.31] (n=3)")


def test_runs_csv_gives_the_same_tables_again(tmp_path):
    records = [record("er", "photo", 0, 90.5), record("deepall", "=photo", 1, 80, steps=3)]
    write_records(tmp_path / "runs.csv", records)
    assert rows_of(read_records([tmp_path / "runs.csv"] * 2)) == rows_of(records)


def test_nothing_or_a_later_format(tmp_path):
    with pytest.raises(UserError, match="no finished runs"):
        read_records([tmp_path])
    (tmp_path / "result.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="later release"):
        read_records([tmp_path])


def test_latex_goes_into_a_paper_as_it_is(tmp_path):
    scores = {"deepall": 80.001, "basic_adv": 79, "er": 80}
    records = [record(m, t, seed, score + seed) for m, score in scores.items() for t in PACS for seed in range(3)]
    write_tables(compare(records)[0].tables(), tmp_path)
    text = (tmp_path / "table.tex").read_text()
    assert (
        "Basic-Adv (resnet18) minus DeepAll" in text and r"\textbf{81.0} $\pm$ 1.0" in text and r"\label{tab:" in text
    )
    assert "over 3 seeds" in text and not re.search(r"n=|-\$0\.0", text)
    if not shutil.which("pdflatex"):
        pytest.skip("LaTeX is not installed")
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Overfull" not in done.stdout


@pytest.mark.filterwarnings("error:Glyph")
def test_users_names_stay_text_in_every_table_and_figure(train, folder, tmp_path):
    for domain in DOMAINS:
        for old, new in (("four", "=4 & 100%_ok"), ("one", 'café, "un"'), ("seven", r"七 $\7$")):
            (folder / domain / old).rename(folder / domain / new)
    target = "=Ann's $pen_1 & 100%"
    (folder / "post").rename(folder / target)
    runs = [train(folder, method, target=target) for method in ("deepall", "er", "disent_latent", "svm")]
    assert target in report([tmp_path / "runs"], tmp_path / "report")
    (tables,) = (tmp_path / "report").glob("digits-*")
    assert r"=Ann's \$pen\_1 \& 100\%" in (tables / "table.tex").read_text()
    for path in (tmp_path / "report/runs.csv", tables / "table.csv", runs[0].folder / "confusion.csv"):
        cells = [cell for row in read_csv(path) for cell in row.values()]
        assert any(cell.startswith("'=") for cell in cells)
        assert not any(cell.startswith("=") for cell in cells)
    names = ("samples", "training_curves", "tsne_er", "tsne_disent", "confusion", "errors")
    figures = {f"{name}-Ann_s_pen_1_100" for name in names}
    assert {path.stem for path in tables.glob("*.png") if Image.open(path).width > 300} == figures
    assert {path.stem for path in tables.glob("*.pdf")} == figures
    assert set(EventAccumulator(str(tables)).Reload().Tags()["images"]) == {f"figures/{name}" for name in figures}

    shutil.rmtree(tmp_path / "runs")
    assert target in report([tmp_path / "report/runs.csv"], tmp_path / "again")


@given(st.text(st.sampled_from("a1 =+-@\t&%$#_{}~^\\|<>[]*\n")))
@example(" ")  # an indented row, and no other
def test_no_text_escapes_its_cell(text):
    assert not re.match(r"\s*[=@]|\s*[+-].*[^\d.]", as_cell(text), re.DOTALL)
    row = as_latex(Table("", "", ["a", "b"], [Row(text, [text])]), "").splitlines()[-4]
    assert re.sub(r"\\[&%$#_{}]|[^&%$#_^~]", "", row) == "&"
    row = as_markdown([["a", "b"], [text, text]]).splitlines()[2]
    assert re.sub(r"\\.|[^|<]", "", row) == "|||"


def test_figure_1_entropy_regularization_prefers_the_invariant_feature():
    x0, x1 = objectives().values()
    assert x1["cls+adv"] < x0["cls+adv"]
    assert x0["cls+adv+er"] < x1["cls+adv+er"]
