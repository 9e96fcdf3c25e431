"""Fine-tune open models from one YAML file. These names, with `tunecli.events` and `tunecli.methods`, are the API."""

from tunecli.api.entry.data import check, init
from tunecli.api.entry.evaluation import evaluate
from tunecli.api.entry.export import export_model, merge_adapter
from tunecli.api.entry.prediction import predict
from tunecli.api.entry.report import write_report
from tunecli.api.entry.training import train
from tunecli.errors import Interrupted, TunecliError, UserError
from tunecli.events import Callback, Stop

__all__ = [
    "Callback",
    "Interrupted",
    "Stop",
    "TunecliError",
    "UserError",
    "check",
    "evaluate",
    "export_model",
    "init",
    "merge_adapter",
    "predict",
    "train",
    "write_report",
]
