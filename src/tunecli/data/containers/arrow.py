"""Parquet and Arrow, the files of `datasets`. Rows are numbered by their place."""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any

from tunecli.data.containers.file import DataFile
from tunecli.data.containers.limits import MAX_ROW, TOO_LONG
from tunecli.data.rows import Problem, Row
from tunecli.errors import UserError, first_line

_BATCH = 256
_Convert = Callable[[Any], Any]


def read(file: DataFile) -> Iterator[Row | Problem]:
    import pyarrow

    file.refuse_part()
    number, converters = 0, None
    try:
        with file.binary() as stream:
            for batch in _batches(file, stream):
                converters = _converters(batch.schema) if converters is None else converters
                is_large = batch.nbytes > MAX_ROW
                for values in batch.select(list(converters)).to_pylist():
                    number += 1
                    if is_large and _characters(values) > MAX_ROW:
                        yield Problem(file.source, number, TOO_LONG)
                        continue
                    for name, convert in converters.items():
                        if convert and values[name] is not None:
                            values[name] = convert(values[name])
                    yield Row(file.source, number, values)
    except (pyarrow.ArrowException, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise UserError(f"{file.source} is damaged or cut short ({first_line(error)}). Fetch it again.") from error


def _batches(file: DataFile, stream: IO[bytes]) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    if file.head.startswith(b"PAR1"):
        # Without these options a whole row group is held at once.
        reader = parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
        groups = map(reader.metadata.row_group, range(reader.num_row_groups))
        file.check_unpacked(sum(group.total_byte_size for group in groups))
        yield from reader.iter_batches(_BATCH, use_threads=False)
        return
    if file.head.startswith(b"ARROW1"):
        reader = ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = ipc.open_stream(stream)
    size = 0
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones
        size += batch.nbytes
        file.check_unpacked(size)
        yield from (batch.slice(start, _BATCH) for start in range(0, len(batch), _BATCH))


def _converters(schema: Any) -> dict[str, _Convert | None]:
    columns = {field.name: _converter(field.type) for field in schema if not field.name.startswith("__index_level_")}
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for name, feature in (described.get("info", {}).get("features") or {}).items():
        if name in columns and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            columns[name] = dict(enumerate(feature.get("names") or [])).get  # -1, unlabelled, becomes empty
    return columns


def _converter(kind: Any) -> _Convert | None:
    """What turns a value of this type back into the one that was stored, if anything must."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if types.is_struct(kind):
        # One schema serves all rows, so each gets the others' keys as nulls.
        fields = {field.name: _converter(field.type) or _same for field in kind}
        return lambda value: {key: fields[key](item) for key, item in value.items() if item is not None}
    if types.is_map(kind):
        item = _converter(kind.item_type) or _same
        return lambda pairs: {str(key): item(value) for key, value in pairs if value is not None}
    if types.is_nested(kind) and hasattr(kind, "value_type") and (inner := _converter(kind.value_type)):
        return lambda items: [None if item is None else inner(item) for item in items]
    return str if types.is_temporal(kind) or types.is_decimal(kind) else None


def _same(value: Any) -> Any:
    return value


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
