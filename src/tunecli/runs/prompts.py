"""How a run's prompts were rendered."""

from pydantic import BaseModel, ConfigDict


class PromptFormat(BaseModel):
    """What it takes, beside the tokenizer and its template, to write a prompt as training did."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    takes_turns: bool = False  # conversations, in a template or written out, rather than plain text
