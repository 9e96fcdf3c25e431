"""Text generation: a causal language model predicts the next token."""

from tunecli.tasks.generate.rows import ANSWERS, FEEDBACK, PAIRS, PromptsToSample
from tunecli.tasks.registry import TaskSpec

SPEC = TaskSpec(
    "tunecli.tasks.generate.model:CausalLM",
    (ANSWERS, PAIRS, FEEDBACK, PromptsToSample()),
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
