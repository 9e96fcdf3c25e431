"""Fine-tune open models from one YAML file. These names, with `tunecli.events` and `tunecli.methods`, are the API."""

from tunecli.api.entry.evaluation import evaluate
from tunecli.api.entry.export import merge_adapter
from tunecli.api.entry.training import train
from tunecli.errors import TunecliError, UserError
from tunecli.events import Callback, Stop

__all__ = ["Callback", "Stop", "TunecliError", "UserError", "evaluate", "merge_adapter", "train"]
