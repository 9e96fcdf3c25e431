"""Declares the commands and their arguments. --help lists the commands in this order."""

import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import tunecli
from tunecli import terminal
from tunecli.cli import comparisons, screens
from tunecli.cli.chat import run_chat
from tunecli.cli.screens import print_result
from tunecli.commands.chat import open_chat
from tunecli.commands.env import environment
from tunecli.commands.evaluate import NotBetter
from tunecli.commands.predict import predict_compactly
from tunecli.distributed import launch
from tunecli.errors import UserError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file; `tunecli init` writes one.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=3.")]
Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, its config file, a checkpoint, or a PEFT adapter.")
]
AllowChangedBase = Annotated[
    bool, typer.Option("--allow-changed-base", help="Go on although the base's weights changed after training.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, to standard output.")]
Temperature = Annotated[float, typer.Option(help="0 takes the likeliest token; above it, tokens are drawn at random.")]
TopK = Annotated[int | None, typer.Option(help="Draw among this many of the likeliest tokens; 0 is all.")]
TopP = Annotated[float | None, typer.Option(help="Draw among the fewest tokens that have this much probability.")]
Seed = Annotated[int | None, typer.Option(help="Decides the draws, above a temperature of 0.")]
Stops = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End an answer before this text; repeatable.")]
JsonSchema = Annotated[str | None, typer.Option(metavar="FILE", help="Hold answers to a JSON schema: a file, or JSON.")]
System = Annotated[str | None, typer.Option(help="A system prompt in place of the trained one; '' for none.")]
OnlyLabels = Annotated[bool, typer.Option("--only-labels", help="Hold answers to the labels seen in training.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output file if it exists.")]
Base = Annotated[bool, typer.Option("--base", help="Ask the model as it was before the run.")]
OverwriteExport = Annotated[bool, typer.Option("--overwrite", help="Replace what this command wrote there before.")]
Check = Annotated[bool, typer.Option(help="Measure how much of the tuning is kept, which loads the whole model.")]

# Of `eval` and `report`.
Runs = Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, their config files, or adapters.")]
Data = Annotated[str | None, typer.Option(help="Rows to score instead of the held-out set.")]
Columns = Annotated[
    list[str] | None, typer.Option("--column", metavar="ROLE=NAME", help="A column of --data; repeatable.")
]
Limit = Annotated[int | None, typer.Option(min=1, help="Score this many rows, drawn at random.")]
General = Annotated[str | None, typer.Option(help="Also score this general text, to see what was forgotten.")]
Generate = Annotated[bool, typer.Option("--generate", help="Also generate answers, and judge them.")]
MaxNewTokens = Annotated[int | None, typer.Option(help="By default, ample for the expected answers.")]
Metrics = Annotated[
    list[str] | None,
    typer.Option("--metric", metavar="NAME", help="Such as bleu, rouge, pass@5 or MODULE:FUNCTION; the first decides."),
]
Samples = Annotated[int | None, typer.Option(metavar="N", help="Answers to draw for pass@K; K by default.")]
Judge = Annotated[str | None, typer.Option(metavar="MODEL|URL", help="Ask this model which answer is better.")]
JudgeModel = Annotated[str | None, typer.Option(metavar="NAME", help="The model at the URL of --judge.")]
DecideBy = Annotated[str | None, typer.Option(help="The metric whose verdict is the overall one.")]
RequireBetter = Annotated[
    bool, typer.Option("--require-better", help="Exit with status 3 unless each run is better than its base.")
]


def _print_version(asked: bool) -> None:
    if asked:
        terminal.write(f"tunecli {version('tunecli')}\n")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks and other libraries' messages.")] = False,
) -> None:
    """Fine-tune open models from one YAML file. Start with `tunecli init`."""


@app.command()
def init(
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="A file, folder, quoted glob or Hub data set.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A Hub id or a folder; by default a small one.")] = None,
    method: Annotated[str | None, typer.Option(help="By default, the one that the data is shaped for.")] = None,
    from_config: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Translate Axolotl's, LLaMA-Factory's or TRL's config."),
    ] = None,
    output: Annotated[Path, typer.Option(help="The config file to write.")] = Path("tune.yaml"),
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the config file.")] = False,
) -> None:
    """Write a commented config for your data, or for the bundled sample."""
    tunecli.init(data, model=model, method=method, from_config=from_config, output=output, overwrite=overwrite)
    name = shlex.quote(str(output))
    terminal.write(terminal.printable(f"Wrote {output}. Next:\n  tunecli check {name}\n  tunecli train {name}\n"))


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(metavar="N", help="Show the first N kept rows as they are trained.")] = 2,
    as_json: Json = False,
) -> None:
    """Show what would be trained, without loading weights."""
    print_result(partial(tunecli.check, config, overrides=overrides or (), show=show), as_json, screens.show_check)


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint, if there is one.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in the output folder.")] = False,
    as_json: Json = False,
) -> None:
    """Train an adapter, or a whole model."""
    command = partial(tunecli.train, config, overrides=overrides or (), resume=resume, overwrite=overwrite)
    print_result(command, as_json and launch.rank() == 0)


@app.command()
def sweep(
    context: typer.Context,
    config: ConfigFile,
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=A,B,C | KEY=LOW..HIGH]...", help="Without any, rates around the config's."),
    ] = None,
    trials: Annotated[int | None, typer.Option(min=1, help="By default every combination, or 8 for ranges.")] = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="What chooses the best, as in eval.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with a sweep that was stopped.")] = False,
    as_json: Json = False,
) -> None:
    """Try several settings, stop the poor trials early, and name the best run."""
    print_result(_bind(tunecli.sweep, context, settings=settings or ()), as_json, comparisons.show_sweep)


@app.command("eval")
def evaluate(
    context: typer.Context,
    run: Runs,
    data: Data = None,
    columns: Columns = None,
    limit: Limit = None,
    general: General = None,
    generate: Generate = False,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stops = None,
    json_schema: JsonSchema = None,
    system: System = None,
    only_labels: OnlyLabels = False,
    metrics: Metrics = None,
    samples: Samples = None,
    judge: Judge = None,
    judge_model: JudgeModel = None,
    decide_by: DecideBy = None,
    require_better: RequireBetter = False,
    output: Annotated[Path | None, typer.Option(help="Write each row to a .csv, .tsv, .jsonl or .json file.")] = None,
    overwrite: Overwrite = False,
    allow_changed_base: AllowChangedBase = False,
    as_json: Json = False,
) -> None:
    """Compare a run with its base on the same rows, or several runs with each other."""
    _measure(tunecli.evaluate, context, comparisons.show_evaluation)


@app.command()
def predict(
    context: typer.Context,
    run: Run,
    texts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TEXT]...", help="Without any, each line of standard input; - is all of it as one."),
    ] = None,
    images: Annotated[
        list[str] | None, typer.Option("--image", metavar="FILE", help="A picture to ask each text about; repeatable.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="A file with an input in each row.")] = None,
    column: Annotated[str | None, typer.Option(help="The column of --data that holds the input.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write the rows with their answers to a .csv, .tsv, .jsonl or .json file.")
    ] = None,
    overwrite: Overwrite = False,
    only_labels: OnlyLabels = False,
    prompt_name: Annotated[
        str | None, typer.Option(help="One of an embedding model's own prompts, such as query.")
    ] = None,
    top_labels: Annotated[
        int | None, typer.Option(metavar="N", help="Give a classifier's N likeliest labels instead of all.")
    ] = None,
    base: Base = False,
    max_new_tokens: Annotated[int | None, typer.Option(help="The longest answer; 256 by default.")] = None,
    samples: Annotated[int, typer.Option(metavar="N", help="Draw N answers to each input, each in a row.")] = 1,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stops = None,
    json_schema: JsonSchema = None,
    system: System = None,
    allow_changed_base: AllowChangedBase = False,
    as_json: Json = False,
) -> None:
    """Answer, classify or embed texts, pictures, the rows of a file, or standard input."""
    if texts:
        texts = [_read_input() if text == "-" else text for text in texts]
    elif data is None and not sys.stdin.isatty():
        texts = [line.removesuffix("\r") for line in _read_input().split("\n") if line.strip()]
    show = None if output else screens.show_predictions
    command = _bind(predict_compactly, context, texts=texts or (), images=images or (), stop=stop or ())
    print_result(command, as_json, show)


@app.command()
def chat(
    context: typer.Context,
    run: Run,
    images: Annotated[
        list[str] | None, typer.Option("--image", metavar="FILE", help="A picture for the first message; repeatable.")
    ] = None,
    base: Base = False,
    max_new_tokens: Annotated[int | None, typer.Option(help="The longest answer; 1024 by default.")] = None,
    temperature: Temperature = 0.7,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stops = None,
    json_schema: JsonSchema = None,
    system: System = None,
    allow_changed_base: AllowChangedBase = False,
) -> None:
    """Talk to the tuned model, and switch to its base to compare."""
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives input() line editing and history)
    with _bind(open_chat, context, images=images or (), stop=stop or ())() as session:
        run_chat(session)


@app.command()
def serve(
    context: typer.Context,
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Each is a model, under its folder's name.")],
    host: Annotated[str, typer.Option(help="0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="What clients must send; TUNECLI_API_KEY hides it from ps.")
    ] = None,
    allow_changed_base: AllowChangedBase = False,
) -> None:
    """Serve runs through OpenAI's API."""
    with _exit_on_signals():
        _bind(tunecli.serve, context)()


@app.command()
def report(
    context: typer.Context,
    runs: Runs,
    output: Annotated[Path | None, typer.Option(help="By default NAME-report.html, in the working directory.")] = None,
    data: Data = None,
    columns: Columns = None,
    limit: Limit = None,
    general: General = None,
    generate: Generate = False,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stops = None,
    json_schema: JsonSchema = None,
    system: System = None,
    only_labels: OnlyLabels = False,
    metrics: Metrics = None,
    samples: Samples = None,
    judge: Judge = None,
    judge_model: JudgeModel = None,
    decide_by: DecideBy = None,
    require_better: RequireBetter = False,
    overwrite: Overwrite = False,
    allow_changed_base: AllowChangedBase = False,
    as_json: Json = False,
) -> None:
    """Write one HTML page about a run, or several side by side."""
    _measure(tunecli.write_report, context, comparisons.show_report)


@app.command("merge-adapter")
def merge_adapter(
    context: typer.Context,
    run: Run,
    output: Annotated[Path, typer.Option(help="The folder to write.")],
    dtype: Annotated[Literal["bf16", "fp16", "fp32"] | None, typer.Option(help="By default, the base's.")] = None,
    check: Check = True,
    overwrite: OverwriteExport = False,
    allow_changed_base: AllowChangedBase = False,
    as_json: Json = False,
) -> None:
    """Fold an adapter into its base, as a folder that plain transformers loads."""
    with _exit_on_signals():
        print_result(_bind(tunecli.merge_adapter, context), as_json, screens.show_merge)


@app.command()
def export(
    context: typer.Context,
    run: Run,
    format: Annotated[
        Literal["gguf", "gguf-lora", "onnx"],
        typer.Option(
            help="gguf for llama.cpp and Ollama; gguf-lora for its --lora; onnx for classifiers and embeddings."
        ),
    ],
    output: Annotated[Path, typer.Option(help="The file to write, such as model.gguf.")],
    quant: Annotated[
        Literal["f16", "q8_0", "q4_0", "q4_k_m"] | None,
        typer.Option(case_sensitive=False, help="For gguf; f16 by default. q4_k_m needs llama-quantize."),
    ] = None,
    check: Check = True,
    overwrite: OverwriteExport = False,
    allow_changed_base: AllowChangedBase = False,
    as_json: Json = False,
) -> None:
    """Write a run or a model as one file for llama.cpp and Ollama, or for onnxruntime."""
    show = screens.show_onnx if format == "onnx" else screens.show_gguf
    with _exit_on_signals():
        print_result(_bind(tunecli.export_model, context), as_json, show)


@app.command()
def push(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, its config file, or a merged model.")],
    repo: Annotated[str, typer.Argument(metavar="REPO", help="OWNER/NAME on the Hub.")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone see it.")] = False,
    as_json: Json = False,
) -> None:
    """Upload a run to the Hub: privately, and without checkpoints, rows of data or local paths."""
    print_result(_bind(tunecli.push, context), as_json, screens.show_push)


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, with which editors complete and check it."""
    print_result(tunecli.config_schema, as_json=True)


@app.command()
def env(as_json: Json = False) -> None:
    """Show devices, memory, precisions, fast paths and versions. A bug report starts with it."""
    print_result(environment, as_json, screens.show_environment)


def _bind(function: Callable[..., Any], context: typer.Context, **changed: Any) -> Callable[[], Any]:
    """Binds the command's arguments to its function in the API, which takes them under the same names."""
    return partial(function, **{name: value for name, value in context.params.items() if name != "as_json"} | changed)


def _measure(function: Callable[..., Any], context: typer.Context, show: Callable[..., None]) -> None:
    lists = {name: context.params[name] or () for name in ("metrics", "stop", "columns")}
    try:
        print_result(_bind(function, context, **lists), context.params["as_json"], show)
    except NotBetter as error:
        print_result(partial(dict, error.result), context.params["as_json"], show)
        raise


def _read_input() -> str:
    try:
        return sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n")
    except UnicodeDecodeError:
        raise UserError("Standard input is not UTF-8 text. Save it as a file, and give that to --data.") from None


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Exits through cleanup on SIGTERM and SIGHUP, which would otherwise leave gigabytes in a hidden folder."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous = {
        number: signal.signal(number, lambda number, _: sys.exit(128 + number))
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
