"""`eval`: the base beside the tuned model, on the same rows."""

from typing import Any

from accelerate.utils import release_memory

from tunecli.api.serving import TargetModels
from tunecli.api.targets import Target
from tunecli.data.cache import tokenized
from tunecli.data.findings import store_warnings
from tunecli.data.splits import draw, load_splits
from tunecli.data.store import ExampleSet
from tunecli.errors import UserError
from tunecli.evaluation.scoring import measure_set, summarise
from tunecli.events import Events
from tunecli.methods import Method, create_method
from tunecli.models.objective import Measurement, Objective, References
from tunecli.models.probe import enable_fast_paths
from tunecli.models.scorer import Scorer

_DEFAULT_MICRO_BATCH_TOKENS = 2048


def run_evaluation(target: Target, data: str | None, limit: int | None, events: Events) -> dict[str, Any]:
    config = target.config
    method, models = create_method(config), TargetModels(target)
    examples = _given_rows(models, data, method, events) if data else _held_out_rows(models, method, events)
    examples = draw(examples, limit, config.train.seed)
    references = References(len(examples))

    def measure(model: Any, task: str) -> list[Measurement]:
        scorer, tokens = Scorer(model, models.dtype), config.train.micro_batch_tokens
        if config.train.fast:
            enable_fast_paths(scorer, min(int(examples.column("length").max()), config.data.max_length), events)
        objective = Objective(method, scorer, _DEFAULT_MICRO_BATCH_TOKENS if tokens == "auto" else tokens)
        return measure_set(objective, examples, references, events, task)

    before = after = measure(models.load_start(), "Scoring the base")
    if target.folder:
        references.sealed = True
        release_memory()
        after = measure(models.load_tuned(), "Scoring the tuned model")
    base, tuned = summarise(method, before), summarise(method, after)
    return {
        "examples": len(examples),
        "tuned": target.folder is not None,
        "metrics": {name: {"base": base[name], "tuned": tuned[name]} for name in base},
    }


def _given_rows(models: TargetModels, data: str, method: Method, events: Events) -> ExampleSet:
    store = tokenized([data], models.encoder, models.target.config.data, method.rows, events)
    for warning in store_warnings(store):
        events.warn(warning)
    return ExampleSet.whole(store)


def _held_out_rows(models: TargetModels, method: Method, events: Events) -> ExampleSet:
    target, config = models.target, models.target.config
    if target.record is None or not target.record.data_fingerprints["eval"]:
        raise UserError(f"{target.name} has no held-out rows. Give some with --data FILE.")
    if isinstance(config.data.eval, list):
        held_out: ExampleSet | None = ExampleSet.whole(
            tokenized(config.data.eval, models.encoder, config.data, method.rows, events)
        )
    else:
        held_out = load_splits(config.data, models.encoder, method.rows, config.train.seed, events).held_out
    if held_out is None or held_out.fingerprint() != target.record.data_fingerprints["eval"]:
        raise UserError(
            f"The data of {target.name} has changed since it was trained, so its held-out rows can't be found again. "
            "Give some with --data FILE."
        )
    return held_out
