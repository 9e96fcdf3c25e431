"""Parquet and Arrow, the files of `datasets`. Rows are numbered by their place."""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from tunecli.data.formats import arrow_sizes
from tunecli.data.formats.file import DataFile
from tunecli.data.formats.limits import CELL_BYTES, MAX_COLUMNS, MAX_ROW, TOO_LONG, characters, too_wide
from tunecli.data.rows import Number, Problem, Row

_BATCH, _BATCH_BYTES = 256, 2**24
_Convert = Callable[[Any], Any]


def read(file: DataFile) -> Iterator[Row | Problem]:
    import pyarrow

    file.refuse_part()
    number, converters = 0, None
    try:
        with file.binary() as stream:
            for batch in _batches(file, stream):
                converters = _converters(batch.schema) if converters is None else converters
                for values in _rows(file, batch):
                    number += 1
                    if values is None:
                        yield Problem(file.source, number, TOO_LONG)
                        continue
                    for name, convert in converters.items():
                        if convert and values[name] is not None:
                            values[name] = convert(values[name])
                    own = {name: value for name, value in values.items() if not name.startswith("__index_level_")}
                    yield Row(file.source, number, own, columns=values if file.options.keep_all else None)
    except (pyarrow.ArrowException, ValueError, LookupError, OverflowError, RecursionError) as error:
        raise file.damaged(error) from error


def _rows(file: DataFile, batch: Any) -> Iterator[dict[str, Any] | None]:
    """Yields None for a row that is over the limit, without making Python's objects of a very large one."""
    sizes = arrow_sizes.of_rows(file, batch)
    step = _BATCH if sizes.max(initial=0) < _BATCH_BYTES / _BATCH else 1
    for start in range(0, len(batch), step):
        if sizes[start] > CELL_BYTES * MAX_ROW:
            yield None
            continue
        for size, values in zip(sizes[start : start + step], batch.slice(start, step).to_pylist(), strict=True):
            yield None if size > MAX_ROW and characters(values) > MAX_ROW else values


def _batches(file: DataFile, stream: IO[bytes]) -> Iterator[Any]:
    """The whole file is measured first, so that one past a limit is refused before it is unpacked."""
    from pyarrow import ipc, parquet

    if file.head.startswith(b"PAR1"):
        # Without these options a whole row group is held at once.
        reader = parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
        _check_width(file, reader.schema_arrow)
        largest = arrow_sizes.check_parquet(file, stream, reader.metadata)
        yield from reader.iter_batches(int(np.clip(_BATCH_BYTES // (largest + 1), 1, _BATCH)), use_threads=False)
        return

    def batches() -> Iterator[Any]:
        stream.seek(0)
        reader = ipc.open_file(stream) if file.head.startswith(b"ARROW1") else ipc.open_stream(stream)
        _check_width(file, reader.schema)
        return map(reader.get_batch, range(reader.num_record_batches)) if file.head.startswith(b"ARROW1") else reader

    arrow_sizes.check_compressed_buffers(file)
    size = 0
    for batch in batches():
        batch.validate()
        file.check_expanded(size := size + arrow_sizes.of_rows(file, batch).sum())
    for batch in batches():
        batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones
        yield batch


def _check_width(file: DataFile, schema: Any) -> None:
    if len(schema) > MAX_COLUMNS:
        raise too_wide(file.source)


def _converters(schema: Any) -> dict[str, _Convert | None]:
    columns = {field.name: _converter(field.type) for field in schema}
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for name, feature in (described.get("info", {}).get("features") or {}).items():
        if name in columns and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            columns[name] = dict(enumerate(feature.get("names") or [])).get  # -1, unlabelled, becomes empty
    return columns


def _converter(kind: Any) -> _Convert | None:
    """What turns a value of this type back into the one that was stored, if anything must."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: json.loads(text, parse_float=Number.spelled)
    if types.is_float32(kind):  # as a Python float, 3.1 would read 3.0999999046325684
        return lambda value: Number.spelled(repr(float(str(np.float32(value)))), value) if np.isfinite(value) else value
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
