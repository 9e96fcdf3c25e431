"""Translates lists of data sets into the `data` section."""

import os
import re
from dataclasses import dataclass, field

from tunecli.data.layouts import names
from tunecli.starter.importing.translation import Translation

_FILE = re.compile(r".*\.(jsonl?|csv|tsv|parquet|arrow|txt)(\.\w+)?", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_USUAL = names.USUAL | {"input": ("input", "context"), "label": names.VERDICT, "images": names.IMAGES}


@dataclass
class DataSet:
    sources: list[str]
    keys: str  # those that say where it is
    columns: dict[str, str] = field(default_factory=dict)  # by our role
    column_keys: str = ""
    limit: int | None = None
    limit_keys: str = ""


def read_data_set(t: Translation, path_key: str, config_key: str, split_key: str, files_key: str = "") -> DataSet:
    """Reads the arguments of `datasets.load_dataset` from these keys."""
    if not (path := t.get(path_key, str)):
        raise t.error(path_key.rpartition(".")[0], f"{path_key} is missing. Name the data set's file or Hub id there.")
    data_set = DataSet([], f"{path_key} {config_key} {split_key} {files_key}")
    split, _, part = t.get(split_key, str, "").partition("[")
    if first := re.fullmatch(r"0?:(\d+)\]", part):
        data_set.limit, data_set.limit_keys = int(first[1]), split_key
    elif part or "+" in split:
        split = split.partition("+")[0]
        t.refuse(split_key, f"all of {split} is read, and nothing else; data.limit takes a count of rows")
    if isinstance(t.values.get(files_key), dict):  # by split
        t.open(files_key)
        files_key = f"{files_key}.{split or 'train'}"
        data_set.keys += f" {files_key}"
    files = t.get(files_key, list, [])
    is_local = os.path.exists(t.path(path)) or t.keys(f"{path_key.rpartition('.')[0]}.ds_type")  # noqa: PTH110
    if files and _HUB_ID.fullmatch(path) and not is_local:
        t.refuse(files_key, "a Hub data set is read by its config and split; download these files and name them")
    elif files:
        inside = [t.path(f"{path}/{name}") for name in files]
        data_set.sources = inside if all(map(os.path.exists, inside)) else list(map(t.path, files))
        return data_set
    config = next(iter(t.get(config_key, list, [])), "")
    data_set.sources = [source_name(t.path(path), config, split)]
    return data_set


def source_name(path: str, config: str = "", split: str = "") -> str:
    """Returns a source as data.train spells it. To `datasets`, a single file is one split called train."""
    if _FILE.fullmatch(path):
        return path
    return path + (f":{config}" if config else "") + (f"@{split}" if split else "")


def read_columns(t: Translation, data_set: DataSet, roles: dict[str, str]) -> None:
    """Adds the columns that these keys name, each in its role."""
    for key, role in roles.items():
        if column := t.get(key, str):
            data_set.columns[role] = column
            data_set.column_keys += f" {key}"


def translate_data(t: Translation, train: list[DataSet], held_out: list[DataSet], size_key: str) -> None:
    """Sets the sources and their columns. `size_key` says how much of the training data is held out."""
    if train:
        t.set("data.train", _listed(train), " ".join(each.keys for each in train))
    if held_out:
        t.set("data.eval", _listed(held_out), " ".join(each.keys for each in held_out))
        t.refuse(" ".join(each.limit_keys for each in held_out), "all of the held-out set is read")
    elif (size := t.get(size_key, float, 0)) >= 1:
        t.refuse(size_key, "data.eval takes a share, not a count, so auto is used: 5%, at most 500 rows")
        t.set("data.eval", "auto", size_key)
    else:
        t.set("data.eval", size or "none", size_key)

    limits, keys = [each.limit for each in train if each.limit], " ".join(each.limit_keys for each in train)
    if limits and len(limits) == len(train):
        t.set(
            "data.limit", sum(limits), keys, "drawn at random" + ", from all the data sets together" * (len(train) > 1)
        )
    else:
        t.refuse(keys, "data.limit is one count for all the data sets")

    every = train + held_out
    keys = " ".join(each.column_keys for each in every)
    if every and every[0].columns and all(each.columns == every[0].columns for each in every):
        t.set("data.columns", every[0].columns, keys)
    elif all(names.normal(column) in _USUAL[role] for each in every for role, column in each.columns.items()):
        t.skip(keys, "columns of these names are recognised")
    else:
        t.refuse(keys, "data.columns is one mapping for all the data sets, and theirs differ; rename the columns")


def _listed(data_sets: list[DataSet]) -> str | list[str]:
    sources = [source for each in data_sets for source in each.sources]
    return sources[0] if len(sources) == 1 else sources


def translate_length(t: Translation) -> None:
    """Sets data.max_length, which for a sampled answer counts its prompt too."""
    length, answer = t.get("max_length", int), t.settings.get("method.max_new_tokens", 0)
    if length and length > answer:
        t.set("data.max_length", length, "max_length")
        t.refuse("max_prompt_length", "data.max_length limits a prompt and its answer together")
    elif answer:
        prompt = t.get("max_prompt_length", int) or length or 2048
        t.set("data.max_length", prompt + answer, "max_prompt_length max_length", "with the answer")
