"""What the user should know about the data before training on it."""

from collections.abc import Iterator

from tunecli.data.dataset import statistics
from tunecli.data.dataset.splits import Splits
from tunecli.data.dataset.statistics import Figures
from tunecli.data.dataset.store import TokenStore
from tunecli.data.layouts import names
from tunecli.data.layouts.names import some_columns
from tunecli.data.rows import Problem
from tunecli.terminal import plural

_DROPPED_SHOWN = 10


def summary(splits: Splits) -> str:
    """The short form of `check`. Its warnings are `split_warnings`."""
    store, train = splits.train.store, statistics.sizes(splits.train)
    layouts = dict.fromkeys(
        f"{shape['name']} ({', '.join(f'{role}: {column}' for role, column in shape['columns'].items())})"
        for shape in store.report.shapes
    )
    epoch = f"An epoch has {train['tokens']:,} tokens, of which {train['trained_tokens']:,} are trained."
    if not store.kind.has_targets:
        labels = store.kind.label_counts(splits.train)
        epoch = f"There are {len(labels):,} labels." if labels else f"An epoch has {train['tokens']:,} tokens."
    noun = "example" if statistics.split_texts(store) else "row"
    return (
        f"Read {plural(store.report.rows, 'row')} as {' and '.join(layouts)}.\n"
        f"{plural(train['rows'], noun)} to train on, {len(splits.held_out or ()):,} held out. {epoch}"
    )


def split_warnings(splits: Splits) -> list[str]:
    stores = dict.fromkeys(examples.store for examples in splits.sets)
    warnings = [warning for store in stores for warning in store_warnings(store)]
    return [*warnings, *_overlap_warnings(splits), *splits.kind.warnings(splits)]


def store_warnings(store: TokenStore) -> list[str]:
    report, warnings = store.report, []
    for shape in report.shapes:
        if shape["unused"]:
            warnings.append(f"{shape['source']}: these columns are not used: {some_columns(shape['unused'])}.")
        for role in ("completion", "messages", "chosen", "text"):
            if names.is_rejected(column := shape["columns"].get(role, "")):
                warnings.append(
                    f"{shape['source']}: the column '{column}' is learnt as a good answer, though its name says that "
                    "it was rejected. Check data.columns."
                )
    if report.dropped:
        warnings.append(f"Dropped {len(report.dropped):,} of {plural(report.rows, 'row')}:{_listed(report.dropped)}")
    if (cut := statistics.truncation(store))["rows"]:
        can_split = report.long_texts and not statistics.split_texts(store)
        lost = "the trained tokens and those answers' endings" if store.kind.has_targets else "the tokens"
        warnings.append(
            f"Truncated {plural(cut['rows'], 'row')}, which loses {cut['share_lost']:.1%} of {lost} "
            f"(first: {_at(cut['first'][0])}). "
            f"A data.max_length of {store.rows['length'].max()} would keep them whole."
            + (" `data.overlong: split` trains all of a long text, as several examples." if can_split else "")
        )
    if (copies := statistics.duplicates(store))["rows"]:
        warnings.append(
            f"Found {plural(copies['rows'], 'duplicate row')} ({_first_match(copies)}). "
            "Every copy is kept, so such a row weighs more than the others."
        )
    warnings += [
        f"In {plural(count, 'row')} (first: {first}), {note}." for note, (count, first) in report.notes.items()
    ]
    return warnings


def _overlap_warnings(splits: Splits) -> Iterator[str]:
    shared = statistics.overlap(splits)
    if not shared or not shared["first"]:
        return
    parts = [f"{plural(shared['rows'], 'row')} in both"] if shared["rows"] else []
    if shared["prompts_only"]:
        parts.append(f"{plural(shared['prompts_only'], 'held-out row')} with a prompt that is trained on")
    yield (
        f"The training and held-out sets overlap: {', and '.join(parts)} ({_first_match(shared)}). "
        "The held-out figures will look better than they are; remove these rows from one side."
    )


def _listed(dropped: list[Problem]) -> str:
    lines = [str(problem) for problem in dropped[:_DROPPED_SHOWN]]
    if more := len(dropped) - len(lines):
        lines.append(f"... and {more:,} more; `tunecli check --json` lists them all.")
    return "".join(f"\n  {line}" for line in lines)


def _at(place: Figures) -> str:
    return f"{place['source']}, line {place['line']}"


def _first_match(figures: Figures) -> str:
    row = figures["first"][0]
    twin = row["same_as"]
    return f"first: {_at(row)} repeats " + (f"line {twin['line']}" if twin["source"] == row["source"] else _at(twin))
