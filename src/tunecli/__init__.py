"""Fine-tune open models from one YAML file. These names, with `tunecli.events` and `tunecli.methods`, are the API."""

from tunecli.commands.check import check
from tunecli.commands.evaluate import evaluate
from tunecli.commands.export import export_model
from tunecli.commands.init import init
from tunecli.commands.merge import merge_adapter
from tunecli.commands.predict import predict
from tunecli.commands.push import push
from tunecli.commands.report import write_report
from tunecli.commands.schema import config_schema
from tunecli.commands.serve import serve
from tunecli.commands.sweep import sweep
from tunecli.commands.train import train
from tunecli.errors import Interrupted, TunecliError, UserError
from tunecli.events import Callback, Stop

__all__ = [
    "Callback",
    "Interrupted",
    "Stop",
    "TunecliError",
    "UserError",
    "check",
    "config_schema",
    "evaluate",
    "export_model",
    "init",
    "merge_adapter",
    "predict",
    "push",
    "serve",
    "sweep",
    "train",
    "write_report",
]
