"""What the page is drawn from, made up so that no model is needed, and a way to read the page back."""

from html.parser import HTMLParser

from tunecli.config import load_config
from tunecli.report.content import RunContent
from tunecli.runs.record import RunRecord


def metric(base, tuned, verdict="better"):
    change = tuned - base
    return {"base": base, "tuned": tuned, "change_ci95": [change - 0.1, change + 0.1], "verdict": verdict}


def made_up(name="tickets", *, steps=20, metrics=None, rows=(), overrides=(), **result):
    metrics = metrics or {"loss": metric(2.0, 0.5)}
    decided_by = next(iter(metrics))
    lines = [{"step": step, "epoch": 1, "loss": 2 / step, "learning_rate": 1e-4} for step in range(1, steps + 1)]
    return RunContent(
        name,
        load_config({"model": "owner/base", "data": "rows.jsonl"}, overrides).to_dict(),
        RunRecord(output=name, date="2026-01-02", status="finished", steps=steps, total_steps=steps),
        [{"step": 0, "eval": {"loss": 2.0}}, *lines, {"step": steps, "eval": {"loss": 0.5}}],
        {"examples": 40, "verdict": metrics[decided_by]["verdict"], "decided_by": decided_by, "metrics": metrics}
        | result,
        list(rows),
        statistics={"format": "table", "rows": 200},
    )


class _Text(HTMLParser):
    def __init__(self):
        super().__init__()
        self.parts = []

    def handle_data(self, data):
        if self.lasttag != "style":
            self.parts.append(data)


def text_of(page):
    reader = _Text()
    reader.feed(page)
    return " ".join(" ".join(reader.parts).split())
