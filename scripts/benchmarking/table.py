"""gpu-check's table. It is written anew after each result, so a run that is cut off keeps what it has."""

from pathlib import Path
from typing import NamedTuple

TOOLS = {"tunecli": "tunecli", "plain": "transformers and peft", "trl": "TRL", "liger": "TRL with Liger"}
COLUMNS = (
    "model",
    "training",
    "tool",
    "tokens/s",
    "peak GiB",
    "matmul",
    "tunecli's speed",
    "tunecli's memory",
    "notes",
)


class Case(NamedTuple):
    size: str
    adapter: str
    method: str


class Table:
    def __init__(self, path: Path, cases: list[Case]) -> None:
        self.path, self.facts = path, {}
        by_size = sorted(cases, key=lambda case: case.size)
        self.results = {(case, tool): {"outcome": "not reached"} for case in by_size for tool in TOOLS}

    def say(self, topic: str, text: str) -> None:
        self.facts[topic] = text
        self._write(f"{topic}: {text}")

    def add(self, case: Case, tool: str, result: dict) -> None:
        self.results[case, tool] = result
        self._write(self._row(case, tool))

    def render(self) -> str:
        facts = [f"- {topic}: {text}" for topic, text in self.facts.items()]
        rows = [_line(COLUMNS), _line(["---"] * len(COLUMNS)), *(self._row(*key) for key in self.results)]
        return "\n".join(["# gpu-check", "", *facts, *(["", *rows] if self.results else []), ""])

    def _write(self, news: str) -> None:
        self.path.write_text(self.render(), encoding="utf-8")
        print(news, flush=True)

    def _row(self, case: Case, tool: str) -> str:
        result, ours = self.results[case, tool], self.results[case, "tunecli"]
        cells = [case.size, f"{case.method}, {case.adapter}", TOOLS[tool]]
        if "outcome" in result:
            return _line([*cells, *[""] * 5, result["outcome"]])
        cells += [f"{result['speed']:,.0f}", f"{result['bytes'] / 2**30:.1f}", f"{result['share']:.0%}"]
        if tool == "tunecli" or "outcome" in ours:
            cells += ["", ""]
        else:
            cells += [f"{ours['speed'] / result['speed']:.1f}x", f"{ours['bytes'] / result['bytes']:.2f}"]
        return _line([*cells, " ".join(result["notes"])])


def _line(cells: list[str] | tuple[str, ...]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
