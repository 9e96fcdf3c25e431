"""How a config names a reward, and the options of the built-in ones."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from tunecli.config.document import guess_types
from tunecli.config.schema import Section, Shorthand, Text
from tunecli.errors import suggest


class Compared(Section):
    column: Text | None = None
    """The column with the right answer, if that is not the row's completion."""


class Pattern(Section):
    pattern: Text
    """A regular expression, to be found anywhere in the answer or its reasoning. `.` matches a line break too."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"it is no regular expression: {error}") from None
        return pattern


class Json(Section):
    json_schema: Annotated[dict[str, Any] | Text | None, BeforeValidator(guess_types)] = Field(None, alias="schema")
    """A JSON Schema that the answer must fit too, or its file."""


class Length(Section):
    free_tokens: int = Field(0, ge=0)
    """An answer of up to this many tokens has no penalty."""


BUILT_IN: dict[str, type[Section]] = {
    "exact_match": Compared,
    "token_f1": Compared,
    "final_number_match": Compared,
    "tool_call_match": Compared,
    "regex": Pattern,
    "valid_json": Json,
    "length": Length,
}


class RewardSettings(Shorthand):
    """A reward: a built-in's name, `MODULE:FUNCTION`, or a `model`. Its own options stand beside that."""

    model_config = ConfigDict(extra="allow")

    name: Text | None = None
    model: Text | None = None
    weight: float = 1.0
    folder: Text | None = None  # where the function's module is, unless it is installed

    @property
    def options(self) -> Any:
        """Returns a built-in's validated options, or else the keyword arguments for the user's own."""
        given = dict(self.model_extra or {})
        return BUILT_IN[self.name].model_validate(given) if self.name in BUILT_IN else guess_types(given)

    @property
    def label(self) -> str:
        """Names its metric, in the characters that every tracker takes."""
        name = Path(self.model).name if self.model else re.split("[:.]", self.name or "")[-1]
        return re.sub(r"[^\w-]", "_", name)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.name is None) == (self.model is None):
            raise ValueError("a reward has either a `name` or a `model`")
        if self.name and self.name not in BUILT_IN and not {":", "."} & set(self.name):
            advice = suggest(self.name, BUILT_IN)
            raise ValueError(f"there is no reward '{self.name}'. {advice} Your own is written MODULE:FUNCTION")
        if self.model or self.name in BUILT_IN:
            known = ["weight", *(BUILT_IN[self.name].keys() if self.name else ())]
            for key in [*(self.model_extra or {}), *["folder"] * bool(self.folder)]:
                if key not in known:
                    raise ValueError(f"{self.label} has no option '{key}'. {suggest(key, known).rstrip('.')}")
        try:
            _ = self.options
        except ValidationError as error:
            detail = error.errors()[0]
            raise ValueError(
                f"{self.name}: {detail['loc'][0]}: {detail['msg'].removeprefix('Value error, ')}"
            ) from None
        return self

    def with_paths(self, locate: Callable[[str], str | None]) -> Self:
        found: Mapping[str, str | None]
        if self.model:
            found = {"model": locate(self.model)}
        elif self.name in BUILT_IN:
            schema = (self.model_extra or {}).get("schema")
            found = {"schema": locate(schema) if isinstance(schema, str) else None}
        elif self.folder:
            found = {"folder": locate(self.folder)}
        else:  # so that `eval` finds it from any working directory
            module = re.split("[:.]", self.name or "")[0]
            path = locate(f"{module}.py") or locate(f"{module}/__init__.py")
            found = {"folder": path and str(Path(path).parents[path.endswith("__init__.py")])}
        return self.model_copy(update={key: path for key, path in found.items() if path})
