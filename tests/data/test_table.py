import pytest
from helpers import paths_in, same_weights, write_table

from domaingen.data.table import read_images
from domaingen.errors import UserError


def test_a_table_gives_the_weights_that_its_folders_do(train, folder):
    assert same_weights(train(write_table(folder)), train(folder))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "My labels;;\n\n" + text.replace(",", ";") + ";;\n",
        lambda text: text.replace(",", "\t").replace("path\tlabel", "Path\t LABEL "),
        lambda text: text.replace("/", "\\").replace(",one,post", ", One ,post"),
        lambda text: "\n".join(",".join(line.split(",")[::-1]) for line in text.splitlines()),
    ],
)
def test_as_spreadsheets_save_it(folder, saved):
    table = write_table(folder)
    expected = read_images(table, {})
    table.write_text(saved(table.read_text()), encoding="utf-8", newline="")
    assert read_images(table, {}) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gone.png,one,pen", "line 92: there is no image"),
        ("pen/one/000.png,,pen", "line 92: 'label' has no value"),
        ("pen/one/000.png,four,pen", "line 92: .* says otherwise"),
        ("pen/one/000.png,one,pen,more", "line 92: there are more cells"),
    ],
)
def test_a_bad_row_is_named_by_its_line(folder, row, message):
    table = write_table(folder)
    table.write_text(table.read_text() + row)
    with pytest.raises(UserError, match=message):
        read_images(table, {})


def test_a_group_never_crosses_a_split_even_between_domains(train, folder):
    def patient(path):
        return "shared" if path.stem == "000" else f"{path.parts[-3]}{int(path.stem) // 2}"

    run = train(write_table(folder, header=("path", "label", "domain", "group"), extra=lambda path: [patient(path)]))
    trained, held, tested = (set(map(patient, paths_in(run, part))) for part in ("train", "val", "test"))
    assert held and not trained & held and not (trained | held) & tested
    assert run.result["n_test"] == 27


def test_any_column_can_be_the_domain_and_a_split_is_followed(train, folder):
    def more(path):
        return ["odd" if int(path.stem) % 2 else "even", "Train" if int(path.stem) < 6 else "validation"]

    table = write_table(folder, header=("path", "label", "domain", "Day", "split"), extra=more)
    result = train(table, "deepall", target="odd", domain_column="day").result
    assert (result["sources"], result["n_train"], result["n_val"], result["n_test"]) == (["even"], 27, 18, 45)


def test_class_folders_alone_are_one_domain(train, clean):
    result = train(clean / "pen", "deepall", target="none").result
    assert (result["sources"], result["classes"]) == (["pen"], ["four", "one", "seven"])
