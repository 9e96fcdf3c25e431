"""Reads Parquet and Arrow, the files of `datasets`. Rows are numbered by their position.

Values are measured before they are unpacked: compression, dictionaries, runs and views let a few bytes be gigabytes.
"""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow import compute, ipc, parquet, types

from tunecli.data.formats.file import DataFile, damaged
from tunecli.data.formats.limits import CELL_BYTES, MAX_COLUMNS, MAX_ROW, TOO_LONG, characters, too_wide
from tunecli.data.rows import Number, Problem, Row

_BATCH, _BATCH_BYTES = 256, 2**24
_Convert = Callable[[Any], Any]
_Sizes = NDArray[np.float64]  # floats, which can't overflow
_OBJECT_BYTES = 64  # of a struct, which becomes a dict
_FRAMES = (0xFD2FB528, 0x184D2204)  # how zstd's and LZ4's begin
_SMALL, _DICTIONARY_GROWTH = 2**20, 2**24


def read(file: DataFile) -> Iterator[Row | Problem]:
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
        raise damaged(file.source, error) from error


def _rows(file: DataFile, batch: Any) -> Iterator[dict[str, Any] | None]:
    """Yields None for a row that is over the limit, without making Python's objects of a very large one."""
    sizes = _row_sizes(file, batch)
    step = _BATCH if sizes.max(initial=0) < _BATCH_BYTES / _BATCH else 1
    for start in range(0, len(batch), step):
        if sizes[start] > CELL_BYTES * MAX_ROW:
            yield None
            continue
        for size, values in zip(sizes[start : start + step], batch.slice(start, step).to_pylist(), strict=True):
            yield None if size > MAX_ROW and characters(values) > MAX_ROW else values


def _batches(file: DataFile, stream: IO[bytes]) -> Iterator[Any]:
    """Yields a file's batches. It is measured first, so that one past a limit is refused before it is unpacked."""
    if file.head.startswith(b"PAR1"):
        # Without these options a whole row group is held at once.
        reader = parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
        _check_width(file, reader.schema_arrow)
        largest = _check_parquet(file, stream, reader.metadata)
        yield from reader.iter_batches(int(np.clip(_BATCH_BYTES // (largest + 1), 1, _BATCH)), use_threads=False)
        return

    def batches() -> Iterator[Any]:
        stream.seek(0)
        reader = ipc.open_file(stream) if file.head.startswith(b"ARROW1") else ipc.open_stream(stream)
        _check_width(file, reader.schema)
        return map(reader.get_batch, range(reader.num_record_batches)) if file.head.startswith(b"ARROW1") else reader

    _check_compressed_buffers(file)
    size = 0
    for batch in batches():
        batch.validate()
        file.check_expanded(size := size + _row_sizes(file, batch).sum())
    for batch in batches():
        batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones
        yield batch


def _check_width(file: DataFile, schema: Any) -> None:
    if len(schema) > MAX_COLUMNS:
        raise too_wide(file.source)


def _converters(schema: Any) -> dict[str, _Convert | None]:
    columns = {field.name: _converter(field) for field in schema}
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for name, feature in (described.get("info", {}).get("features") or {}).items():
        if name in columns and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            columns[name] = dict(enumerate(feature.get("names") or [])).get  # -1, unlabelled, becomes empty
    return columns


def _converter(field: Any) -> _Convert | None:
    """Returns what turns a value of this field back into the one that was stored, if anything must."""
    kind, unknown = field.type, (field.metadata or {}).get(b"ARROW:extension:name")  # as JSON is before pyarrow 19
    if getattr(kind, "extension_name", None) == "arrow.json" or unknown == b"arrow.json":
        return lambda text: json.loads(text, parse_float=Number.spelled)
    if types.is_float32(kind):  # as a Python float, 3.1 would read 3.0999999046325684
        return lambda value: Number.spelled(repr(float(str(np.float32(value)))), value) if np.isfinite(value) else value
    if types.is_struct(kind):
        # One schema serves all rows, so each gets the others' keys as nulls.
        fields = {each.name: _converter(each) or _same for each in kind}
        return lambda value: {key: fields[key](item) for key, item in value.items() if item is not None}
    if types.is_map(kind):
        item = _converter(kind.item_field) or _same
        return lambda pairs: {str(key): item(value) for key, value in pairs if value is not None}
    if types.is_nested(kind) and hasattr(kind, "value_field") and (inner := _converter(kind.value_field)):
        return lambda items: [None if item is None else inner(item) for item in items]
    return str if types.is_temporal(kind) or types.is_decimal(kind) else None


def _same(value: Any) -> Any:
    return value


def _check_parquet(file: DataFile, stream: IO[bytes], metadata: Any) -> float:
    """Refuses a file that is past a limit, and returns about the size of its largest row."""
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    file.check_unpacked(sum(group.total_byte_size for group in groups))
    total = largest = 0.0
    for index, group in enumerate(groups):
        row = 0.0
        for leaf in range(group.num_columns):
            chunk, rows = group.column(leaf), max(group.num_rows, 1)
            stored, count = chunk.total_uncompressed_size, chunk.num_values
            size = stored + count * (CELL_BYTES + max(metadata.schema.column(leaf).length, 0))
            file.check_expanded(total := total + size)
            row += size / rows
            if chunk.physical_type != "BYTE_ARRAY" or count * stored < _SMALL:
                continue
            if "DELTA_BYTE_ARRAY" in chunk.encodings:  # each value may repeat all of the one before it
                file.check_expanded(size := stored * count / rows)
                row += size
            elif chunk.has_dictionary_page and "DELTA_LENGTH_BYTE_ARRAY" not in chunk.encodings:
                sizes = _dictionary_page_sizes(file, stream, metadata, index, leaf)
                file.check_expanded(total := total + sizes.sum())
                row += sizes.max(initial=0)
        largest = max(largest, row)
    return largest


def _dictionary_page_sizes(file: DataFile, stream: IO[bytes], metadata: Any, group: int, leaf: int) -> _Sizes:
    reader = parquet.ParquetReader()
    reader.open(stream, metadata=metadata, read_dictionary=[leaf], pre_buffer=False, buffer_size=2**20)
    sizes, first = [np.zeros(0)], 0
    for batch in reader.iter_batches(1024, [group], [leaf], use_threads=False):
        sizes.append(_row_sizes(file, batch))
        first = first or batch.get_total_buffer_size()
        if batch.get_total_buffer_size() > first + _DICTIONARY_GROWTH:  # plain pages follow, whose size is stated
            break
    return np.concatenate(sizes)


def _check_compressed_buffers(file: DataFile) -> None:
    """Sums the unpacked lengths that precede the file's frames: pyarrow unpacks a batch before it tells its size."""
    size, rest = 0.0, b""
    for chunk in file.chunks():
        words = np.frombuffer(rest + chunk, "<u8", (len(rest) + len(chunk)) // 8)
        lengths = words[:-1][np.isin(words[1:] & 0xFFFFFFFF, _FRAMES)]
        file.check_unpacked(size := size + float(lengths[lengths < 2**44].sum()))
        rest = chunk[-8:]


def _row_sizes(file: DataFile, batch: Any) -> _Sizes:
    file.check_expanded(CELL_BYTES * len(batch) * max(batch.num_columns, 1))
    return sum((_value_sizes(file, column) for column in batch.columns), np.zeros(len(batch)))


def _value_sizes(file: DataFile, array: Any) -> _Sizes:
    kind, count = array.type, len(array)
    file.check_expanded(CELL_BYTES * count)
    if not count:
        return np.zeros(0)
    if hasattr(array, "storage"):
        return _value_sizes(file, array.storage)
    if types.is_dictionary(kind):
        return np.r_[_value_sizes(file, array.dictionary), 0][_numbers(array.indices.cast("int64"), -1)]
    if types.is_run_end_encoded(kind):
        runs = np.searchsorted(_numbers(array.run_ends), array.offset + np.arange(count), side="right")
        return _value_sizes(file, array.values)[runs]
    if types.is_struct(kind) or types.is_union(kind):
        fields = (_value_sizes(file, array.field(index)) for index in range(kind.num_fields))
        parts = fields if types.is_struct(kind) else (sizes.max(initial=0) for sizes in fields)
        return sum(parts, np.full(count, float(_OBJECT_BYTES)))
    if types.is_nested(kind):
        if types.is_fixed_size_list(kind):
            edges = (array.offset + np.arange(count + 1)) * kind.list_size
        else:
            edges = _numbers(array.offsets)
        starts, stops = (edges, edges + _numbers(array.sizes)) if hasattr(array, "sizes") else (edges[:-1], edges[1:])
        before = np.r_[0, _value_sizes(file, array.values).cumsum()]
        return CELL_BYTES + before[stops] - before[starts]
    if types.is_string_view(kind) or types.is_binary_view(kind):  # a view begins with its length
        lengths = np.frombuffer(array.buffers()[1], "<u4", 4 * (array.offset + count))[4 * array.offset :: 4]
    elif any(test(kind) for test in (types.is_string, types.is_large_string, types.is_binary, types.is_large_binary)):
        lengths = _numbers(compute.binary_length(array))
    else:
        lengths = np.full(count, kind.byte_width if types.is_fixed_size_binary(kind) else 0)
    return lengths + np.float64(CELL_BYTES)


def _numbers(array: Any, null: int = 0) -> NDArray[Any]:
    return (array.fill_null(null) if array.null_count else array).to_numpy()
