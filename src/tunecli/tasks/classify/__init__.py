"""Text classification and regression: a head maps a text, or a pair of texts, to logits."""

from tunecli.tasks.classify.rows import Labels, Numbers
from tunecli.tasks.registry import CHAT_KEYS, TaskSpec

SPEC = TaskSpec(
    "tunecli.tasks.classify.model:TextClassifier",
    (Labels(), Numbers()),
    "sentence-transformers/all-MiniLM-L6-v2",
    has_head=True,
    unused_keys=CHAT_KEYS,
)
