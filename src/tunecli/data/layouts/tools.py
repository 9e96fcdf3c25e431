"""Tools and calls to them, in the one form that chat templates take."""

from typing import Any

from tunecli.data.layouts.cells import is_empty, unpacked
from tunecli.data.rows import BadRow


def read_tools(cell: Any) -> list[dict[str, Any]] | None:
    return [_tool(tool) for item in _items(cell) for tool in _declared(item)] or None


def _declared(item: Any) -> list[Any]:
    """Gemini lists several functions in one tool."""
    listed = isinstance(item, dict) and (item.get("functionDeclarations") or item.get("function_declarations"))
    return listed if isinstance(listed, list) else [item]


def read_calls(cell: Any) -> list[dict[str, Any]]:
    return [_call(item) for item in _items(cell)]


def _items(cell: Any) -> list[Any]:
    value = unpacked(cell)
    if is_empty(value) or value == "null":
        return []
    return [unpacked(item) for item in value] if isinstance(value, list) else [value]


def _function(item: Any) -> dict[str, Any] | None:
    """The part with the name, which OpenAI wraps in an object and others don't."""
    function = (item.get("function") or item) if isinstance(item, dict) else None
    is_named = isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]
    return function if is_named else None


def _tool(item: Any) -> dict[str, Any]:
    if not (function := _function(item)):
        raise BadRow("its tools must be a JSON list of functions, each with a 'name'")
    fields = {
        "parameters" if key == "input_schema" else key: value
        for key, value in function.items()
        if value is not None and key != "type"
    }
    if "parameters" in fields:
        fields["parameters"] = unpacked(fields["parameters"])
    return {"type": "function", "function": fields}


def _call(item: Any) -> dict[str, Any]:
    if not (function := _function(item)):
        raise BadRow("a tool call must be a JSON object with a 'name' and 'arguments'")
    given = (function[key] for key in ("arguments", "input", "args", "parameters") if not is_empty(function.get(key)))
    # Templates serialise the arguments themselves, and would quote a string of JSON a second time.
    arguments = unpacked(next(given, {}))
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of the call to '{function['name']}' are not a JSON object")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call if is_empty(item.get("id")) else {"id": str(item["id"]), **call}
