"""Workloads of three kinds, from random words, for those who have no data at hand. Only their shapes matter."""

import json
import random
from pathlib import Path

BATCH_SIZE = 8
WORDS = (  # noqa: SIM905
    "the of and to in is that for it with as on be at by this have from or one had not but what all were when we "
    "there can an your which their said if will each about how up out them then many some so these would other"
).split()


def turn(role: str, rng: random.Random, fewest: int, most: int) -> dict[str, str]:
    return {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(fewest, most)))}


def write_workloads(folder: Path, scale: int = 1) -> list[Path]:
    rng = random.Random(0)
    system = turn("system", rng, 600, 600)
    workloads = {
        # Short prompts and long answers: almost nothing to share.
        "instruct": [
            {"prompt": [turn("user", rng, 8, 40)], "completion": [turn("assistant", rng, 20, 400)]}
            for _ in range(32 * scale)
        ],
        # One long system prompt, and short answers.
        "router": [
            {"prompt": [system, turn("user", rng, 6, 30)], "completion": [turn("assistant", rng, 2, 8)]}
            for _ in range(16 * scale)
        ],
        "pairs": [
            {
                "prompt": [turn("user", rng, 20, 300)],
                "chosen": [turn("assistant", rng, 50, 500)],
                "rejected": [turn("assistant", rng, 50, 500)],
            }
            for _ in range(16 * scale)
        ],
    }
    for name, rows in workloads.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [folder / f"{name}.jsonl" for name in workloads]


def read_rows(path: Path | str) -> list[dict]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line.strip()]


def has_pictures(path: Path | str) -> bool:
    return "images" in read_rows(path)[0]
