"""The result of `check`, for a person to read."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.text import Text

from tunecli import terminal
from tunecli.cli.output import Result
from tunecli.data.row_kind import RowKind
from tunecli.errors import UserError
from tunecli.tasks.registry import find_row_kind
from tunecli.terminal import gibibytes

_DROPPED_SHOWN = 50
_LABELS_SHOWN = 8
_COLUMNS_SHOWN = 50
_BAR_WIDTH = 40


def show_check(console: Console, result: Result) -> None:
    screen = _Screen(console)
    try:
        kind = find_row_kind(result["kind"])
    except UserError:  # a plug-in's own
        kind = RowKind()
    screen.section("Data", _data_lines(result))
    if result["eval_source"]:
        screen.section("Held-out data", _data_lines(result["eval_source"]))
    if not kind.has_pictures:
        screen.section("Tokens in a row's longest sequence", _length_lines(result, screen.bar))
    if labels := result["labels"]:
        screen.section(f"Training rows of the {len(labels):,} labels", _label_lines(labels))
    screen.section("Run", _run_lines(result))
    for example in result["examples"]:
        screen.example(example, kind)
    listed = {_dropped_line(row) for data in (result, result["eval_source"]) if data for row in data["dropped"][:1]}
    for warning in result["warnings"]:
        first, *rest = warning.split("\n")
        is_listed_above = bool(rest) and rest[0] in listed
        console.print(
            screen.text(f"Warning: {first.removesuffix(':') + '.' if is_listed_above else warning}", "yellow")
        )
    if not result["warnings"]:
        console.print("No warnings.", style="green")


class _Screen:
    def __init__(self, console: Console) -> None:
        self._console = console
        # Brackets as well as colour, which a pipe loses and which doesn't show on white space.
        self._open, self._close, self.bar = ("[[", "]]", "#") if console.options.ascii_only else "⟦⟧█"

    def text(self, content: str, style: str = "") -> Text:
        encoding = self._console.encoding
        return Text.assemble((terminal.printable(content).encode(encoding, "backslashreplace").decode(encoding), style))

    def section(self, title: str, lines: Iterable[str]) -> None:
        self._console.print(title, style="bold")
        for line in lines:
            self._console.print(self.text(f"  {line}"))
        self._console.print()

    def example(self, example: Result, kind: RowKind) -> None:
        sequences = example["sequences"]
        for index, sequence in enumerate(sequences):
            part = f", sequence {index + 1} of {len(sequences)}" if len(sequences) > 1 else ""
            if names := kind.sequence_names:
                part = f", {names[min(index, len(names) - 1)]}"
            if "label" in example:
                part += f", {kind.describe_label(example['label'])}"
            size = f"{sequence['tokens']:,} {'patches' if kind.has_pictures else 'tokens'}"
            if sequence["spans"]:
                size = f"{sequence['trained_tokens']:,} of {size} are {self._open}trained{self._close}"
            title = f"{example['source']}, line {example['line']}{part}: {size}"
            self._console.print(self.text(title, "bold"))
            self._console.print(self._marked(sequence["text"], sequence["spans"]))
            self._console.print()

    def _marked(self, text: str, spans: list[list[int]]) -> Text:
        marked, done = Text(), 0
        for start, stop in spans:
            marked += self.text(text[done:start], "dim")
            marked += self.text(f"{self._open}{text[start:stop]}{self._close}", "green")
            done = stop
        return marked + self.text(text[done:].removesuffix("\n"), "dim")


def _data_lines(data: Result) -> Iterator[str]:
    for shape in data["shapes"]:
        yield f"{shape['source']}: {shape['name']}"
        roles = [*shape["columns"].items(), *(("not used", column) for column in shape["unused"][:_COLUMNS_SHOWN])]
        if (more := len(shape["unused"]) - _COLUMNS_SHOWN) > 0:
            roles.append(("not used", f"and {more:,} more"))
        width = max((len(role) for role, _ in roles), default=0)
        yield from (f"  {role:{width}} <- {column}" for role, column in roles)
    dropped = data["dropped"]
    yield (
        f"Rows: {data['rows']:,} read, {data['kept']:,} kept, {len(dropped):,} dropped. "
        f"Duplicates among those kept: {data['duplicates']['rows']:,}."
    )
    yield from map(_dropped_line, dropped[:_DROPPED_SHOWN])
    if len(dropped) > _DROPPED_SHOWN:
        yield f"  ... and {len(dropped) - _DROPPED_SHOWN:,} more; --json lists them all."
    if split := data["split"]:
        yield f"Long texts: {split['rows']:,}, split into {split['examples']:,} examples, which count as rows below."
    if bias := data.get("length_bias"):
        yield (
            f"The chosen answer is the longer in {bias['chosen_longer'] / bias['pairs']:.0%} of the pairs: "
            f"{bias['chosen_mean_tokens']:,.0f} tokens on average, against {bias['rejected_mean_tokens']:,.0f}."
        )


def _dropped_line(row: Result) -> str:
    return f"  {row['source']}, line {row['line']}: {row['reason']}"


def _label_lines(labels: dict[str, int]) -> list[str]:
    """The most and the least frequent."""
    lines = [f"{rows:>7,}  {label}" for label, rows in labels.items()]
    return (
        lines
        if len(lines) <= _LABELS_SHOWN
        else [*lines[: _LABELS_SHOWN // 2], "    ...", *lines[-_LABELS_SHOWN // 2 :]]
    )


def _length_lines(result: Result, block: str) -> Iterator[str]:
    lengths, cut = result["lengths"], result["truncation"]
    bins = [(f"{part['from']:,}-{part['to']:,}", part["rows"]) for part in lengths["histogram"]]
    width, most = max(len(label) for label, _ in bins), max(rows for _, rows in bins)
    for label, rows in bins:
        bar = block * -(-rows * _BAR_WIDTH // most)  # rounded up, so that a single row shows
        yield f"{label:>{width}}  {rows:{len(f'{most:,}')},}  {bar}".rstrip()
    yield "Shortest {min:,}, median {median:,}, 95th percentile {p95:,}, longest {max:,}.".format(**lengths)
    cost = f"{cut['rows']:,} of the rows, and {cut['share_lost']:.1%} of the trained tokens are lost"
    yield f"data.max_length ({result['max_length']:,}) cuts {cost if cut['rows'] else 'nothing short'}."


def _run_lines(result: Result) -> Iterator[str]:
    for name, size in (("Training", result["train"]), ("Held-out", result["held_out"])):
        if size:
            trained = f" ({size['trained_tokens']:,} trained)" if size["trained_tokens"] < size["tokens"] else ""
            yield f"{name} rows: {size['rows']:,}, with {size['tokens']:,} tokens{trained}."
    if shared := result["overlap"]:
        yield f"Rows in both sets: {shared['rows']:,}. With only the prompt in both: {shared['prompts_only']:,}."
    else:
        yield "No rows are held out; data.eval takes a file or a fraction."
    memory = result["memory"]
    yield f"Steps: {result['steps']:,} ({result['steps_per_epoch']:,} an epoch), in batches of {result['batch_size']}."
    yield (
        f"Memory: about {gibibytes(memory['estimated_bytes'])} of the {gibibytes(memory['free_bytes'])} free on "
        f"{memory['device']}, in {memory['precision']}"
        + (", with activation checkpointing." if memory["activation_checkpointing"] else ".")
    )
