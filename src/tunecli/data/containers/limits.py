"""How much a data file may ask of the machine. docs/files.md states these."""

from tunecli.errors import UserError

MAX_ROW = 10_000_000  # characters
MAX_NESTING = 100
MAX_RATIO = 200  # of unpacked to packed bytes, once past MAX_UNPACKED
MAX_UNPACKED = 512 * 2**20

TOO_LONG = f"the row is over the limit of {MAX_ROW:,} characters"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels"
NOT_TEXT = "it has bytes that are not text in the file's encoding"


def check_unpacked(source: str, unpacked: int, packed: int) -> None:
    if unpacked > max(MAX_UNPACKED, MAX_RATIO * packed):
        raise UserError(
            f"{source} unpacks to over {MAX_UNPACKED // 2**20} MiB and {MAX_RATIO} times its size, which is the limit. "
            "If that is right, give the data as an uncompressed file."
        )
