"""The built-in rewards. Those named like a metric of `eval` compute the same. None of them executes an answer."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunecli.data.dataset.store import ExampleSet
from tunecli.data.layouts.cells import as_text, is_empty
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.data.tokenize.responses import Response
from tunecli.errors import RewardError, UserError, first_line, suggest
from tunecli.evaluation.text_metrics import are_equal, final_number, is_json, token_f1, written_calls
from tunecli.methods.rewards import Compared, RewardSettings
from tunecli.tasks.generate.questions import parse_turn
from tunecli.tasks.generate.rewards.base import Batch, Pending, Rollout


class BuiltIn:
    def __init__(
        self, settings: RewardSettings, most_tokens: int, encoder: ChatEncoder, sets: Sequence[ExampleSet], place: str
    ) -> None:
        self._name, self._options, self._most_tokens, self._encoder = (
            settings.name,
            settings.options,
            most_tokens,
            encoder,
        )
        schema = getattr(self._options, "json_schema", None)
        self._validator = None if schema is None else _validator(schema, place)
        if self._name == "length" and self._options.free_tokens >= most_tokens:
            raise UserError(f"{place}: length: no answer has more than free_tokens. Set it below max_new_tokens.")
        for examples in sets if isinstance(self._options, Compared) else ():
            self._check_rows(examples, place)

    def _check_rows(self, examples: ExampleSet, place: str) -> None:
        report, column = examples.store.report, self._options.column
        if column and column not in report.kept_columns:
            raise UserError(
                f"{place}: {report.sources[0]} has no column '{column}'. {suggest(column, report.kept_columns)}"
            )
        if not column and not any(examples.store.details(row)["expected"] for row in examples.rows):
            example = ["COLUMN", *report.kept_columns][-1]
            raise UserError(
                f"{place}: {self._name} compares with each row's own answer, and {report.sources[0]} has none. "
                f"Name its column, as in {{name: {self._name}, column: {example}}}, or choose other method.rewards."
            )

    def start(self, batch: Batch) -> Pending:
        return lambda: list(map(self._reward, batch.rollouts))

    def _reward(self, rollout: Rollout) -> float | None:
        answer, options = rollout.response.answer, self._options
        match self._name:
            case "regex":
                return float(re.search(options.pattern, rollout.response.output, re.DOTALL) is not None)
            case "valid_json":
                return float(is_json(answer) and self._fits_schema(answer))
            case "length":
                return min(0, options.free_tokens - len(rollout.ids)) / (self._most_tokens - options.free_tokens)
        if (expected := self._expected(rollout)) is None:
            return None
        match self._name:
            case "exact_match":
                return float(
                    _calls(rollout.response) == _calls(expected) if expected.calls else answer == expected.answer
                )
            case "token_f1":
                return token_f1(answer, expected.answer)
            case "final_number_match":
                wanted = final_number(expected.answer)
                return None if wanted is None else float(are_equal(final_number(answer), wanted))
            case _:
                return float(_calls(rollout.response) == _calls(expected)) if _calls(expected) else None

    def _expected(self, rollout: Rollout) -> Response | None:
        if column := self._options.column:
            cell = rollout.columns[column]
            return None if is_empty(cell) else self._encoder.parser.parse(as_text(cell, []))
        return parse_turn(self._encoder, rollout.row.expected) if rollout.row.expected else None

    def _fits_schema(self, answer: str) -> bool:
        from referencing.exceptions import Unresolvable

        try:
            return self._validator is None or self._validator.is_valid(json.loads(answer))
        except Unresolvable as error:
            raise RewardError(f"The reward valid_json has a schema that refers outside itself: {error.ref}.") from error


def _calls(response: Response) -> list[Any]:
    return [(call.name, call.arguments) for call in response.calls] or written_calls(response.answer)


def _validator(schema: dict[str, Any] | str, place: str) -> Any:
    import jsonschema
    from referencing import Registry

    try:
        found = json.loads(Path(schema).read_bytes()) if isinstance(schema, str) else schema
        (kind := jsonschema.validators.validator_for(found)).check_schema(found)
    except (OSError, ValueError, TypeError, jsonschema.SchemaError) as error:
        raise UserError(f"{place}: valid_json needs a JSON Schema or its file: {first_line(error)}.") from None
    return kind(found, registry=Registry())  # the default one would fetch any URL that the schema names
