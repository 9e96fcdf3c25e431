"""Columns, as messages spell them."""

import json
import re
from collections.abc import Iterable, Mapping

_SHOWN = 20
_BARE = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z_]\w*")


def list_names(columns: Iterable[str], separator: str = ", ") -> str:
    quoted = [f"'{str(column)[:60]}'" for column in columns]
    return separator.join(quoted[:_SHOWN]) + (f" and {len(quoted) - _SHOWN} more" if len(quoted) > _SHOWN else "")


def spell_columns(columns: Mapping[str, str]) -> str:
    """As YAML that reads back as the same strings."""
    items = (
        f"{role}: {column if _BARE.fullmatch(column) else json.dumps(column, ensure_ascii=False)}"
        for role, column in columns.items()
    )
    return "{" + ", ".join(items) + "}"
