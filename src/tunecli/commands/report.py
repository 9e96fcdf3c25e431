from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tunecli import files
from tunecli.callbacks.console import reporting
from tunecli.commands import PathLike
from tunecli.commands.evaluate import NotBetter, eval_options, listed
from tunecli.config import load_config
from tunecli.errors import UserError
from tunecli.runs.folder import RunFolder, output_of
from tunecli.runs.targets import Target, find_target


def write_report(
    runs: PathLike | Iterable[PathLike],
    *,
    output: PathLike | None = None,
    require_better: bool = False,
    overwrite: bool = False,
    allow_changed_base: bool = False,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Write one self-contained HTML page about a run, or several side by side. The `options` are `evaluate`'s."""
    targets = [find_run(run, allow_changed_base) for run in listed(runs)]
    settings = eval_options(targets, **options)
    names = _short_names([Path(target.name).resolve() for target in targets])
    path = Path(output if output is not None else f"{names[0] if len(names) == 1 else 'runs'}-report.html").expanduser()
    # This also keeps --overwrite away from a run's own files and from the data.
    if path.suffix.lower() not in (".html", ".htm") and not path.is_dir():
        raise UserError(f"{path}: a report is an HTML page. End its name in .html.")
    for target in targets:
        target.check_output(path, settings.data, settings.general)
    files.check_new_file(path, overwrite)
    with reporting(quiet) as events:
        from tunecli.report.content import gather
        from tunecli.report.page import render

        contents, comparison = gather(dict(zip(names, targets, strict=True)), settings, events)
    page = render(contents, settings.data, comparison.ranking, comparison.why_no_ranking)
    files.check_new_file(path, overwrite)  # again, since measuring takes a while
    files.write_text(path, page)
    described = [
        {
            "run": target.name,
            "status": content.record.status if content.record else None,
            "evaluation": content.result,
            "notes": [note for note in (content.why_no_result, content.why_no_statistics) if note],
        }
        for target, content in zip(targets, contents, strict=True)
    ]
    result = {"output": str(path), "runs": described, **(comparison.ranking or {})}
    for content in contents if require_better else ():
        if not content.result or content.result["verdict"] != "better":
            raise NotBetter(result, content.result or {"decided_by": "any metric", "finding": "none"})
    return result


def find_run(run: PathLike, allow_changed_base: bool) -> Target:
    """Finds the target as other commands do, except that a run without weights will do and a plain model will not."""
    path = Path(run).expanduser()
    folder = RunFolder(output_of(load_config(path), path) if path.is_file() else path)
    if folder.is_run and not (folder.has_adapter or folder.has_model):
        return Target(str(folder.path), folder.read_config(), folder, folder.read_record())
    target = find_target(run, allow_changed_base)
    target.check_base()
    if target.folder is None:
        raise UserError(f"{path} {'is a plain model' if path.exists() else 'does not exist'}; a report is about a run.")
    return target


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Returns the folders' names, with as many of the folders above them as it takes to tell them apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [Path(*path.parts[-depth:]).as_posix() for path in paths]
