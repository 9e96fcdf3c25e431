from pathlib import Path

import datasets
import pytest

from tests import tiny
from tunecli import UserError
from tunecli.data.formats import read_rows
from tunecli.data.formats.sources import resolve_files


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub with a folder that `datasets` really loads. Lists the names asked for."""
    asked, load = [], datasets.load_dataset

    def load_from_folder(name, config):
        asked.append(name)
        if not (folder := tmp_path / ".hub" / name).exists():
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{name}' doesn't exist on the Hub")
        return load(str(folder), config, cache_dir=str(tmp_path / ".downloads"))

    monkeypatch.setattr(datasets, "load_dataset", load_from_folder)
    return asked


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_rows(name, [{"text": Path(name).stem}])


def texts(*sources, **options):
    return [row.values["text"] for file in resolve_files(sources, **options) for row in read_rows(file)]


def test_a_folder_gives_its_data_files_in_order():
    make("d/part-10.jsonl", "d/part-2.JSONL", "d/sub/z.json", "d/.hidden.jsonl", "d/.git/a.json", "d/~$book.xlsx")
    make("d/README.md", "d/notes.txt", "d/logo.png", "d/dataset_info.json", "d/run/run.json", "d/run/metrics.jsonl")
    Path("d/loop").symlink_to(Path("d").resolve())
    warnings = []
    assert texts("d", warn=warnings.append) == ["part-2", "part-10", "z"]
    assert len(warnings) == 1
    assert "notes.txt" in warnings[0]


@pytest.mark.parametrize("test", ["test.jsonl", "data/test-00000-of-00001.jsonl", "test/a.jsonl", "qa_dev.jsonl"])
def test_a_held_out_split_in_the_folder_is_not_trained_on(test):
    make("test/d/train.jsonl", "test/d/latest.jsonl", f"test/d/{test}")
    warnings = []
    assert texts("test/d", warn=warnings.append) == ["latest", "train"]
    assert "the train split is read" in warnings[0]
    assert resolve_files(["test/d"], held_out=True) == [f"test/d/{test}"]


def test_globs_and_lists():
    make("d/train.jsonl", "d/test.jsonl", "d/x/b.jsonl", "d/README.md", "a [1]@2.jsonl")
    warnings = []
    assert texts("a [1]@2.jsonl", "d/**", warn=warnings.append) == ["a [1]@2", "test", "train", "b"]
    assert "also matches test.jsonl" in warnings[0]
    assert texts("d@test") == ["test"]


def test_folders_that_datasets_saved():
    train, test = (datasets.Dataset.from_dict({"text": list(letters)}) for letters in ("abc", "z"))
    datasets.DatasetDict(train=train, test=test).save_to_disk("both", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk("both/train").map(lambda row: {"text": "left behind"})
    assert texts("both") == texts("both/train") == ["a", "b", "c"]
    assert texts("both@test") == texts("both", held_out=True) == ["z"]


def test_hub_data_sets_with_configs_and_splits():
    make(".hub/o/one/train.jsonl", ".hub/o/one/test.jsonl")
    make(".hub/o/v1.5/en/train.jsonl", ".hub/o/v1.5/de/train_de.jsonl", ".hub/o/v1.5/de/test_de.jsonl")
    configs = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in ("en", "de"))
    Path(".hub/o/v1.5/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert texts("o/one", "o/one@test", "o/v1.5:de", "o/v1.5:de@test") == ["train", "test", "train_de", "test_de"]
    for source, message in {
        "o/v1.5": "'en', 'de'.*o/v1.5:CONFIG",
        "o/v1.5:fr": "'en', 'de'",
        "o/one@tset": "Did you mean 'test'",
        "o/one@train[:5]": "data.limit",
        "o/none": "does not exist, and no such data set",
    }.items():
        with pytest.raises(UserError, match=message):
            resolve_files([source])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("trian.jsonl", "trian.jsonl does not exist. Did you mean train.jsonl"),
        ("train.jsnol", "Did you mean train.jsonl"),
        ("train", "Did you mean train.jsonl"),
        ("data/row", "Did you mean data/rows.csv"),
        ("dta/rows.csv", "does not exist"),
        ("./other", "does not exist"),
        ("book.xlsx@March", "does not exist"),
        ("data/*.json", "No data file matches"),
        ("empty", "has no data files"),
        ("https://example.invalid/rows.csv", "Download the file"),
        ("x" * 300, "can't be read"),
    ],
)
def test_a_mistyped_file_is_not_sought_on_the_hub(hub, source, message):
    make("train.jsonl", "data/rows.csv", "empty/README.md")
    with pytest.raises(UserError, match=message):
        resolve_files([source])
    assert not hub
