"""Describes the data: as statistics that JSON can hold, and as the summary and warnings that the user reads."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunecli.data.dataset.splits import Splits
from tunecli.data.dataset.store import ExampleSet, TokenStore
from tunecli.data.layouts import names
from tunecli.data.layouts.names import some_columns
from tunecli.terminal import plural

Stats = dict[str, Any]

_BINS = 10
_PLACES_LISTED = 10
_PAIRS_COMPARED = 5_000
_DROPPED_SHOWN = 10


def describe(splits: Splits) -> Stats:
    """Returns statistics on all of `data.train`, and under `train` and `held_out` on the sets that are used."""
    store, held_out = splits.train.store, splits.held_out
    return {
        **_describe_store(store),
        "eval_source": _describe_store(held_out.store) if held_out and held_out.store is not store else None,
        "train": sizes(splits.train),
        "held_out": sizes(held_out) if held_out else None,
        "overlap": overlap(splits),
        "length_bias": length_bias(splits),
        "labels": splits.kind.label_counts(splits.train),
    }


def _describe_store(store: TokenStore) -> Stats:
    report = store.report
    return {
        "format": ", ".join(dict.fromkeys(layout["name"] for layout in report.layouts)),
        "shapes": report.layouts,
        "rows": report.rows,
        "kept": report.rows - len(report.dropped),
        "split": split_text_stats(store),
        "dropped": [asdict(problem) for problem in report.dropped],
        "lengths": lengths(store.rows["length"]),
        "truncation": truncation(store),
        "duplicates": duplicates(store),
        "pictures": picture_stats(store),
    }


def picture_stats(store: TokenStore) -> Stats | None:
    """Counts the rows with pictures, the different pictures, and the tokens of one."""
    if not store.pictures:
        return None
    tokens = lengths(np.array([picture.tokens for picture in store.pictures]))
    sizes = {name: tokens[name] for name in ("min", "median", "max")}
    return {
        "rows": int(np.count_nonzero(store.rows["picture_tokens"])),
        "distinct": len(store.pictures),
        "tokens": sizes,
    }


def place(store: TokenStore, row: int) -> Stats:
    return {"source": store.report.sources[store.rows["source"][row]], "line": int(store.rows["line"][row])}


def sizes(examples: ExampleSet) -> Stats:
    tokens, trained = (int(examples.column(name).sum()) for name in ("tokens", "trained"))
    return {"rows": len(examples), "tokens": tokens, "trained_tokens": trained}


def lengths(values: NDArray[Any]) -> Stats:
    """Returns quantiles, and a histogram whose bins have a round width and hold both of their ends."""
    shortest, longest = int(values.min()), int(values.max())
    widths = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
    width = next(width for width in widths if longest // width - shortest // width < _BINS)
    counts = np.bincount(values // width - shortest // width).tolist()
    starts = range(shortest // width * width, longest + 1, width)
    median, p95 = np.quantile(values, [0.5, 0.95], method="inverted_cdf").tolist()
    histogram = [
        {"from": start, "to": start + width - 1, "rows": count} for start, count in zip(starts, counts, strict=True)
    ]
    return {"min": shortest, "median": median, "p95": p95, "max": longest, "histogram": histogram}


def truncation(store: TokenStore) -> Stats:
    cut, lost = np.flatnonzero(store.rows["trained_lost"]), int(store.rows["trained_lost"].sum())
    return {
        "rows": len(cut),
        "trained_tokens_lost": lost,
        "share_lost": lost / (lost + int(store.rows["trained"].sum())),
        "first": [place(store, row) for row in cut[:_PLACES_LISTED]],
    }


def split_text_stats(store: TokenStore) -> Stats | None:
    """Returns the rows that `data.overlong: split` cut up, and how many examples they gave."""
    report = store.report
    more = len(store.rows) - (report.rows - len(report.dropped))
    return {"rows": report.long_texts, "examples": report.long_texts + more} if more else None


def duplicates(store: TokenStore) -> Stats:
    """Returns the rows that have the same tokens as an earlier one."""
    _, firsts, groups = np.unique(store.rows["content"], return_index=True, return_inverse=True)
    originals = firsts[groups]
    copies = np.flatnonzero(originals != np.arange(len(originals)))
    first = [place(store, row) | {"same_as": place(store, originals[row])} for row in copies[:_PLACES_LISTED]]
    return {"rows": len(copies), "first": first}


def overlap(splits: Splits) -> Stats | None:
    """Returns the held-out rows that are also trained on, and the further ones of which only the prompt is."""
    train, held_out = splits.train, splits.held_out
    if held_out is None:
        return None
    whole, prompt = (np.isin(held_out.column(name), train.column(name)) for name in ("content", "prompt"))
    first = []
    for index in np.concatenate([np.flatnonzero(whole), np.flatnonzero(prompt & ~whole)])[:_PLACES_LISTED]:
        name, row = "content" if whole[index] else "prompt", held_out.rows[index]
        twin = train.rows[np.argmax(train.column(name) == held_out.store.rows[name][row])]
        first.append(place(held_out.store, row) | {"same_as": place(train.store, twin)})
    return {"rows": int(whole.sum()), "prompts_only": int((prompt & ~whole).sum()), "first": first}


def length_bias(splits: Splits) -> Stats | None:
    """Returns which answer of a pair has more trained tokens. A large set is judged by a random sample."""
    if not splits.kind.has_sides:
        return None
    store = splits.train.store
    rows = np.random.default_rng(0).choice(len(store.rows), min(len(store.rows), _PAIRS_COMPARED), replace=False)
    chosen, rejected = np.array([[side.trained_count for side in store.sequences(row)] for row in rows]).T
    return {
        "pairs": len(rows),
        "chosen_longer": int((chosen > rejected).sum()),
        "rejected_longer": int((chosen < rejected).sum()),
        "chosen_mean_tokens": float(chosen.mean()),
        "rejected_mean_tokens": float(rejected.mean()),
    }


def summary(splits: Splits) -> str:
    """Returns the short form of `check`, without the warnings of `split_warnings`."""
    store, train = splits.train.store, sizes(splits.train)
    layouts = dict.fromkeys(
        f"{layout['name']} ({', '.join(f'{role}: {column}' for role, column in layout['columns'].items())})"
        for layout in store.report.layouts
    )
    epoch = f"An epoch has {train['tokens']:,} tokens, of which {train['trained_tokens']:,} are trained."
    if not store.kind.has_targets:
        labels = store.kind.label_counts(splits.train)
        epoch = f"There are {len(labels):,} labels." if labels else f"An epoch has {train['tokens']:,} tokens."
    noun = "example" if split_text_stats(store) else "row"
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
    for layout in report.layouts:
        if layout["unused"]:
            warnings.append(f"{layout['source']}: these columns are not used: {some_columns(layout['unused'])}.")
        for role in ("completion", "messages", "chosen", "text"):
            if names.is_rejected(column := layout["columns"].get(role, "")):
                warnings.append(
                    f"{layout['source']}: the column '{column}' is learnt as a good answer, though its name says that "
                    "it was rejected. Check data.columns."
                )
    if report.dropped:
        lines = [f"Dropped {len(report.dropped):,} of {plural(report.rows, 'row')}:", *report.dropped[:_DROPPED_SHOWN]]
        if (more := len(report.dropped) - _DROPPED_SHOWN) > 0:
            lines.append(f"... and {more:,} more; `tunecli check --json` lists them all.")
        warnings.append("\n  ".join(map(str, lines)))
    if (cut := truncation(store))["rows"]:
        can_split = report.long_texts and not split_text_stats(store)
        lost = "the trained tokens and those answers' endings" if store.kind.has_targets else "the tokens"
        warnings.append(
            f"Truncated {plural(cut['rows'], 'row')}, which loses {cut['share_lost']:.1%} of {lost} "
            f"(first: {_at(cut['first'][0])}). "
            f"A data.max_length of {store.rows['length'].max()} would keep them whole."
            + (" `data.overlong: split` trains all of a long text, as several examples." if can_split else "")
        )
    if (copies := duplicates(store))["rows"]:
        warnings.append(
            f"Found {plural(copies['rows'], 'duplicate row')} ({_first_match(copies)}). "
            "Every copy is kept, so such a row weighs more than the others."
        )
    warnings += [
        f"In {plural(count, 'row')} (first: {first}), {note}." for note, (count, first) in report.notes.items()
    ]
    return warnings


def _overlap_warnings(splits: Splits) -> Iterator[str]:
    shared = overlap(splits)
    if not shared or not shared["first"]:
        return
    parts = [f"{plural(shared['rows'], 'row')} in both"] if shared["rows"] else []
    if shared["prompts_only"]:
        parts.append(f"{plural(shared['prompts_only'], 'held-out row')} with a prompt that is trained on")
    yield (
        f"The training and held-out sets overlap: {', and '.join(parts)} ({_first_match(shared)}). "
        "The held-out figures will look better than they are; remove these rows from one side."
    )


def _at(place: Stats) -> str:
    return f"{place['source']}, line {place['line']}"


def _first_match(stats: Stats) -> str:
    row = stats["first"][0]
    twin = row["same_as"]
    return f"first: {_at(row)} repeats " + (f"line {twin['line']}" if twin["source"] == row["source"] else _at(twin))
