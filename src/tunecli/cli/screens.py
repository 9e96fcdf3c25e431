"""Prints each command's result, as JSON or for a person to read."""

import json
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from typing import Any

from rich.console import Console
from rich.text import Text

from tunecli import files, terminal
from tunecli.data.row_kind import RowKind
from tunecli.errors import UserError
from tunecli.tasks.registry import find_row_kind
from tunecli.terminal import gibibytes

Result = dict[str, Any]
_DROPPED_SHOWN = 50
_LABELS_SHOWN = 8
_COLUMNS_SHOWN = 50
_BAR_WIDTH = 40


def print_result(command: Callable[[], Any], as_json: bool, show: Callable[[Console, Any], None] | None = None) -> None:
    """Runs a command and prints its result. For JSON, whatever else prints meanwhile goes to standard error."""
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = command()
    if as_json and isinstance(result, list):  # a row at a time, since each may hold thousands of probabilities
        for number, row in enumerate(result):
            terminal.write(("," if number else "[") + json.dumps([files.json_safe(row)], indent=2)[1:-2])
        terminal.write("\n]\n")
    elif as_json:
        terminal.write(json.dumps(files.json_safe(result), indent=2) + "\n")
    elif show:
        show(terminal.console(stderr=False), result)


def show_predictions(console: Console, rows: list[Result]) -> None:
    """Prints one answer alone, and several under their inputs."""
    for row in rows:
        output = row["output"]
        if isinstance(output, list) and row.get("probabilities"):  # several labels
            output = ", ".join(output) or "no label"
        answer = "" if output is None else terminal.printable(str(output))
        if row.get("probabilities"):
            answer += f" ({row['confidence']:.1%})"
        if len(rows) > 1:
            asked = row["input"] or ""
            if isinstance(asked, list):  # turns, or a pair of texts
                asked = asked[-1]["content"] if isinstance(asked[-1], dict) else " | ".join(asked)
            asked = " ".join(asked.split())
            console.print(terminal.printable(asked if len(asked) <= 200 else f"{asked[:197]}..."), style="dim")
            answer = textwrap.indent(answer, "  ")
        console.print(answer)


def _tuning_lines(result: Result) -> list[str]:
    if not (tuning := result["tuning"]):
        return []
    inputs = "training rows" if tuning["measured_on"] == "training rows" else "sample inputs"
    error = f"Rounding moves the outputs {tuning['error']:,.0%} as far as the tuning did"
    if tuning["kept"] is None:
        return [f"{error}, on {inputs}. That hides how much of the tuning it keeps."]
    return [f"It keeps {max(tuning['kept'], 0):.0%} of the tuning, measured against the base on {inputs}. {error}."]


def show_merge(console: Console, result: Result) -> None:
    lines = [f"Wrote {result['output']} in {result['dtype']}.", *_tuning_lines(result)]
    console.print(terminal.printable("\n".join(lines)))
    if "relative_error" in (gap := result["gap"] or {}):
        console.print(f"The gap to base plus adapter on sample inputs: relative error {gap['relative_error']:.1e}.")
    elif gap:
        console.print(
            f"The gap to base plus adapter on sample inputs: KL divergence {gap['kl_divergence']:.1e}, "
            f"the same first choice in {gap['same_top_token']:.0%} of cases."
        )


def show_onnx(console: Console, result: Result) -> None:
    lines = [
        f"Wrote {result['output']} ({result['bytes'] / 2**20:,.1f} MiB). It takes {', '.join(result['inputs'])}.",
        *_tuning_lines(result),
        f"In onnxruntime, its relative error on sample inputs is {result['relative_error']:.1e}.",
    ]
    console.print(terminal.printable("\n".join(lines)))


def show_gguf(console: Console, result: Result) -> None:
    model, system = result["output"], result["system"]
    if result["chat"]:
        options = ["--jinja", "-st", *(["-sys", system] if system else []), "-p", "Your question"]
    else:
        options = ["-no-cnv", "-p", f"{system}\n\nYour prompt" if system else "Your prompt"]
    size = f"{result['bytes'] / 2**20:,.1f} MiB"
    if result["format"] == "gguf-lora":
        wrote, files = f"Wrote {model} ({size}).", ["base.gguf", "--lora", model]
        before, after = [["tunecli", "export", result["base"], "--format", "gguf", "--output", "base.gguf"]], []
    else:
        wrote, files = f"Wrote {model} ({result['quant']}, {size}) and {result['modelfile']}.", [model]
        before, after = [], [["ollama", "create", "my-model", "-f", result["modelfile"]]]
    commands = [*before, ["llama-completion", "-m", *files, "--temp", "0", *options], *after]
    lines = [wrote, *_tuning_lines(result), "To use it:", *(f"  {shlex.join(command)}" for command in commands)]
    console.print(terminal.printable("\n".join(lines)))


def show_push(console: Console, result: Result) -> None:
    seen = "private" if result["private"] else "public"
    removed = f" Removed there: {', '.join(result['removed'])}." if result["removed"] else ""
    console.print(terminal.printable(f"Pushed {len(result['files'])} files to {result['url']} ({seen}).{removed}"))


def show_environment(console: Console, result: Result) -> None:
    console.print(f"{result['platform']}, {result['threads']} thread(s)")
    for device in result["devices"]:
        console.print(f"\n{device['device']}: {device['name']}", style="bold")
        lines = [
            f"memory      {gibibytes(device['free_bytes'])} free of {gibibytes(device['memory_bytes'])}",
            f"precisions  {', '.join(device['precisions'])} at full speed; auto takes {device['precision']}"
            + "; int8 can be asked for" * device["int8"],
            f"fast paths  {', '.join(device['fast_paths']) or 'none'}"
            + ", on native kernels" * device["native_kernels"],
            *device["notes"],
        ]
        console.print("\n".join(f"  {line}" for line in lines))
    console.print("\n" + "\n".join(f"{name:<13} {version}" for name, version in result["versions"].items()))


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
    if rewards := result.get("rewards"):
        tried_on = (
            "the rows' own answers" if rewards[0]["own_answers"] else "a stand-in, since the rows have no answers"
        )
        screen.section(f"Rewards, tried on {tried_on}", map(_reward_line, rewards))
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
            for picture in sequence.get("pictures", ()):
                line = "A picture of {width} by {height} pixels, in {tokens:,} tokens: {path}".format(**picture)
                self._console.print(self.text(line))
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
    for layout in data["shapes"]:
        yield f"{layout['source']}: {layout['name']}"
        roles = [*layout["columns"].items(), *(("not used", column) for column in layout["unused"][:_COLUMNS_SHOWN])]
        if (more := len(layout["unused"]) - _COLUMNS_SHOWN) > 0:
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
    if pictures := data["pictures"]:
        tokens = "{min:,} to {max:,}" if pictures["tokens"]["min"] < pictures["tokens"]["max"] else "{max:,}"
        size = tokens.format(**pictures["tokens"])
        yield f"Pictures: {pictures['distinct']:,} different ones in {pictures['rows']:,} rows, of {size} tokens each."
    if split := data["split"]:
        yield f"Long texts: {split['rows']:,}, split into {split['examples']:,} examples, which count as rows below."
    if bias := data.get("length_bias"):
        yield (
            f"The chosen answer is the longer in {bias['chosen_longer'] / bias['pairs']:.0%} of the pairs: "
            f"{bias['chosen_mean_tokens']:,.0f} tokens on average, against {bias['rejected_mean_tokens']:,.0f}."
        )


def _reward_line(reward: Result) -> str:
    found = (
        f"a mean of {reward['mean']:.4g} on {terminal.plural(reward['rows'], 'row')}" if reward["rows"] else "no row"
    )
    found = found if reward["tried"] else "not tried, since it has weights to load"
    return f"{reward['name']}, weight {reward['weight']:g}: {found}."


def _dropped_line(row: Result) -> str:
    return f"  {row['source']}, line {row['line']}: {row['reason']}"


def _label_lines(labels: dict[str, int]) -> list[str]:
    """Lists the most and the least frequent labels."""
    lines, half = [f"{rows:>7,}  {label}" for label, rows in labels.items()], _LABELS_SHOWN // 2
    return lines if len(lines) <= _LABELS_SHOWN else [*lines[:half], "    ...", *lines[-half:]]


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
        + ", with activation checkpointing" * bool(memory["activation_checkpointing"])
        + " to the host's memory" * (memory["activation_checkpointing"] == "offload")
        + "."
    )
