"""What the user should know about the data before training on it."""

import numpy as np

from tunecli.data.splits import Splits
from tunecli.data.store import TokenStore

_DROPPED_SHOWN = 3


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def split_warnings(splits: Splits) -> list[str]:
    stores = dict.fromkeys(examples.store for examples in splits.sets)
    return [warning for store in stores for warning in store_warnings(store)]


def store_warnings(store: TokenStore) -> list[str]:
    report, warnings = store.report, []
    for shape in report.shapes:
        if shape["unused"]:
            warnings.append(f"{shape['source']}: these columns are not used: {', '.join(shape['unused'])}.")
    if report.dropped:
        listed = "".join(f"\n  {problem}" for problem in report.dropped[:_DROPPED_SHOWN])
        warnings.append(f"Dropped {len(report.dropped):,} of {plural(report.rows, 'row')}:{listed}")
    if truncated := int(np.count_nonzero(store.rows["trained_lost"])):
        lost = int(store.rows["trained_lost"].sum())
        share = lost / (lost + int(store.rows["trained"].sum()))
        warnings.append(
            f"Truncated {plural(truncated, 'row')}, which loses {share:.1%} of the trained tokens and those answers' "
            f"endings. A data.max_length of {store.rows['length'].max()} would keep them whole."
        )
    warnings += [
        f"In {plural(count, 'row')} (first: {first}), {note}." for note, (count, first) in report.notes.items()
    ]
    return warnings
