"""How large the values of a Parquet or Arrow file are, found without unpacking them.

Compression, dictionaries, runs and views each let a few bytes stand for gigabytes.
"""

from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tunecli.data.formats.file import DataFile
from tunecli.data.formats.limits import CELL_BYTES

_Sizes = NDArray[np.float64]  # floats, which can't overflow
_OBJECT_BYTES = 64  # of a struct, which becomes a dict
_FRAMES = (0xFD2FB528, 0x184D2204)  # how zstd's and LZ4's begin
_SMALL, _DICTIONARY_GROWTH = 2**20, 2**24


def check_parquet(file: DataFile, stream: IO[bytes], metadata: Any) -> float:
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
                sizes = _of_dictionary_pages(file, stream, metadata, index, leaf)
                file.check_expanded(total := total + sizes.sum())
                row += sizes.max(initial=0)
        largest = max(largest, row)
    return largest


def _of_dictionary_pages(file: DataFile, stream: IO[bytes], metadata: Any, group: int, leaf: int) -> _Sizes:
    from pyarrow import parquet

    reader = parquet.ParquetReader()
    reader.open(stream, metadata=metadata, read_dictionary=[leaf], pre_buffer=False, buffer_size=2**20)
    sizes, first = [np.zeros(0)], 0
    for batch in reader.iter_batches(1024, [group], [leaf], use_threads=False):
        sizes.append(of_rows(file, batch))
        first = first or batch.get_total_buffer_size()
        if batch.get_total_buffer_size() > first + _DICTIONARY_GROWTH:  # plain pages follow, whose size is stated
            break
    return np.concatenate(sizes)


def check_compressed_buffers(file: DataFile) -> None:
    """pyarrow unpacks a batch before it tells its size. In the file, each frame follows its unpacked length."""
    size, rest = 0.0, b""
    for chunk in file.chunks():
        words = np.frombuffer(rest + chunk, "<u8", (len(rest) + len(chunk)) // 8)
        lengths = words[:-1][np.isin(words[1:] & 0xFFFFFFFF, _FRAMES)]
        file.check_unpacked(size := size + float(lengths[lengths < 2**44].sum()))
        rest = chunk[-8:]


def of_rows(file: DataFile, batch: Any) -> _Sizes:
    file.check_expanded(CELL_BYTES * len(batch) * max(batch.num_columns, 1))
    return sum((_of_values(file, column) for column in batch.columns), np.zeros(len(batch)))


def _of_values(file: DataFile, array: Any) -> _Sizes:
    from pyarrow import compute, types

    kind, count = array.type, len(array)
    file.check_expanded(CELL_BYTES * count)
    if not count:
        return np.zeros(0)
    if hasattr(array, "storage"):
        return _of_values(file, array.storage)
    if types.is_dictionary(kind):
        return np.r_[_of_values(file, array.dictionary), 0][_numbers(array.indices.cast("int64"), -1)]
    if types.is_run_end_encoded(kind):
        runs = np.searchsorted(_numbers(array.run_ends), array.offset + np.arange(count), side="right")
        return _of_values(file, array.values)[runs]
    if types.is_struct(kind) or types.is_union(kind):
        fields = (_of_values(file, array.field(index)) for index in range(kind.num_fields))
        parts = fields if types.is_struct(kind) else (sizes.max(initial=0) for sizes in fields)
        return sum(parts, np.full(count, float(_OBJECT_BYTES)))
    if types.is_nested(kind):
        if types.is_fixed_size_list(kind):
            edges = (array.offset + np.arange(count + 1)) * kind.list_size
        else:
            edges = _numbers(array.offsets)
        starts, stops = (edges, edges + _numbers(array.sizes)) if hasattr(array, "sizes") else (edges[:-1], edges[1:])
        before = np.r_[0, _of_values(file, array.values).cumsum()]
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
