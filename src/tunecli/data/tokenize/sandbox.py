"""Runs a chat template in Jinja's sandbox, as transformers does, with limits on its work and on what it builds."""

import functools
import json
import math
import operator
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import GeneratorType
from typing import Any

from jinja2 import Undefined, meta, nodes, pass_context
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer
from transformers.utils.chat_template_utils import _compile_jinja_template

from tunecli.errors import UserError

MAX_STEPS, MAX_SECONDS = 2_000_000, 5  # in one rendering, and as much again for each _TURNS turns
MAX_CHARACTERS = 2**27  # in one value
_MAX_BUILT = 2 * MAX_CHARACTERS  # in all values together
_MAX_ADDED, _MAX_GROWTH = 2**20, 16  # in the result, since tokenising takes a hundred bytes a character
_TURNS, _MACRO_STEPS, _MAX_BITS, _LONGEST_SOURCE = 2_000, 10, 2**16, 2**20
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
ITEM = 64  # what an item of a list counts for, in characters
FREE_FILTERS = frozenset({"length", "count", "default", "d", "first", "last", "attr"})

_PADDING = {"center", "|center", "ljust", "rjust", "zfill", "to_bytes"}
_BY_ITEM = {
    *("|list", "|sort", "|groupby", "|min", "|max", "|unique", "|map", "|title", "|wordcount", "|urlencode"),
    *("|select", "|reject", "|selectattr", "|rejectattr", "|batch", "|slice", "|join", "|sum"),
}
_SEARCHING = {"|trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rpartition", "rsplit"}
_QUADRATIC = {"|wordwrap", "|urlize", "|striptags", "|pprint", "striptags", "unescape", "encode", "decode"}
_OTHERS = {
    *("expandtabs", "|indent", "replace", "|replace", "join", "translate", "split", "splitlines", "%", "|format"),
    *("|tojson", "|round", "strftime", "generate_lorem_ipsum", "fromkeys"),
}
_NAMED = _PADDING | _BY_ITEM | _SEARCHING | _QUADRATIC | _OTHERS
_PERCENT_FIELD = re.compile(r"[%)][-+ #0]*([\d*]*\.?[\d*]*)")


class Sandbox(ImmutableSandboxedEnvironment):
    """Compiles and renders one template. It is not thread-safe."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        if len(source) > _LONGEST_SOURCE:
            raise _refusal(f"is over {_LONGEST_SOURCE:,} characters long")
        theirs = _compile_jinja_template("").environment
        extensions = [type(extension) for extension in theirs.extensions.values()]
        super().__init__(
            trim_blocks=theirs.trim_blocks, lstrip_blocks=theirs.lstrip_blocks, extensions=extensions, optimized=False
        )
        self.filters = {
            name: each if name in FREE_FILTERS else self._metered(name, each) for name, each in theirs.filters.items()
        }
        self.filters |= {
            f"_{each.__name__}": each for each in (self.step, self.add, self.text, self.built, self.spread)
        }
        # A namespace can grow after it was measured, so it doesn't print what it holds.
        self._namespace = type("Namespace", (theirs.globals["namespace"],), {"__repr__": lambda _: "<Namespace>"})
        self.variables = {**theirs.globals, **variables, "namespace": self._namespace}
        self._start([])
        self._tree = _Metering().visit(self.parse(source)).set_environment(self)
        self._template = self.from_string(self._tree)

    def read_names(self) -> set[str]:
        """Returns the variables that the template may take from its caller."""
        read = {node.name for node in self._tree.find_all(nodes.Name) if node.ctx == "load"}
        return meta.find_undeclared_variables(self._tree) & read

    def render(self, **values: Any) -> str:
        self._start(values.get("messages", []))
        # Template.render would copy every global twice, which takes longer than a simple template does.
        context = Context(self, self.variables | values, None, self._template.blocks)
        text = self.concat(self._template.root_render_func(context))
        if len(text) > _MAX_ADDED and len(text) > _MAX_ADDED + _MAX_GROWTH * self.size(values):
            raise _refusal(f"writes over {_MAX_ADDED:,} characters more than {_MAX_GROWTH} times the conversation")
        return text

    def _start(self, messages: list[Any]) -> None:
        self._messages, self._scale = messages, 1 + len(messages) / _TURNS
        self._steps, self._built, self._max_built = 0, 0, _MAX_BUILT
        self._max_steps = int(MAX_STEPS * self._scale)
        self._sizes: dict[int, tuple[Any, int]] = {}  # each value is held, so that no other gets its id
        self._next_look, self._cpu_start = time.monotonic() + 0.1, 0.0

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Takes a fast path for the commonest look-ups, which the sandbox always allows."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        is_namespace = type(obj) is self._namespace
        if is_namespace and attribute[0] != "_" and type(found := getattr(obj, attribute, self)) is bool:
            return found
        return super().getattr(obj, attribute)

    def concat(self, pieces: Iterable[str]) -> str:
        pieces = list(pieces)
        self._spend(sum(map(len, pieces)))
        return "".join(pieces)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if not isinstance(function, Undefined):
            owner = getattr(function, "__self__", None)
            name = getattr(function, "__name__", "")
            if name == "join":
                arguments = tuple(map(self._listed, arguments))
            _check_size(_predicted_size(name, owner, arguments, options, self.size))
        return self._result(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            _check_bits(left.bit_length() * right if operator == "**" else left.bit_length())
        elif operator == "%":
            _check_size(_predicted_size("%", left, (right,), {}, self.size))
        elif operator == "*":
            for sequence, count in ((left, right), (right, left)):
                if isinstance(sequence, str | bytes | list | tuple) and isinstance(count, int):
                    _check_size(self.size(sequence) * count)
        return self._result(super().call_binop(context, operator, left, right))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (theirs := super().wrap_str_format(value)) is None:
            return None

        def checked(*arguments: Any, **options: Any) -> str:
            named = arguments[0] if value.__name__ == "format_map" and arguments else options
            _MeteredFormatter(self).vformat(value.__self__, arguments, named)
            return theirs(*arguments, **options)

        return checked

    def size(self, value: Any) -> int:
        """Returns about how many characters it would print as. A part that it holds twice counts twice."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if isinstance(value, Undefined | Namespace | LoopContext) or not isinstance(value, Collection):
            return 0
        if id(value) not in self._sizes:
            _check_size(size := ITEM * len(value))
            self.step(None, None, len(value) // 4)
            if not isinstance(value, range):
                size += sum(map(self.size, value)) + sum(map(self.size, value.values() if type(value) is dict else ()))
            self._sizes[id(value)] = (value, size)
        return self._sizes[id(value)][1]

    # The filters that _Metering adds. Taking the context keeps Jinja from calling them while it compiles.

    @pass_context
    def step(self, _: Any, value: Any, steps: int = 1) -> Any:
        self._steps += steps
        if self._steps > self._max_steps:
            raise _refusal(f"takes over {self._max_steps:,} steps for one conversation")
        if time.monotonic() > self._next_look:  # steps differ in cost; the CPU's clock is the slower to read
            self._next_look, self._cpu_start = time.monotonic() + 0.1, self._cpu_start or time.thread_time()
            if time.thread_time() - self._cpu_start > MAX_SECONDS * self._scale:
                raise _refusal(f"takes over {MAX_SECONDS * self._scale:.0f} seconds for one conversation")
        return value

    @pass_context
    def add(self, _: Any, *terms: Any) -> Any:
        if isinstance(terms[0], list | tuple):
            _check_size(size := sum(map(self.size, terms)))
            total = functools.reduce(operator.add, terms)
            self._sizes[id(total)] = (total, size)
            self._spend(8 * len(total))
            return total
        if isinstance(terms[0], str | bytes):
            self._spend(sum(map(operator.length_hint, terms)))
        return functools.reduce(operator.add, terms)

    @pass_context
    def text(self, _: Any, value: Any) -> Any:
        if type(value) is not str:
            self._spend(self.size(value))
        return value

    @pass_context
    def built(self, _: Any, value: Any) -> Any:
        return self._result(value)

    @pass_context
    def spread(self, _: Any, items: Any) -> Any:
        _check_size(ITEM * len(items := self._listed(items)))
        return items

    def _metered(self, name: str, function: Any) -> Any:
        first = int(hasattr(function, "jinja_pass_arg"))  # Jinja gives some filters itself before the value

        @functools.wraps(function)
        def metered(*arguments: Any, **options: Any) -> Any:
            value = self._listed(arguments[first]) if name in ("join", "sum") else arguments[first]
            _check_size(_predicted_size(f"|{name}", value, arguments[first + 1 :], options, self.size))
            return self._result(function(*arguments[:first], value, *arguments[first + 1 :], **options))

        return metered

    def _result(self, value: Any) -> Any:
        if type(value) is str:
            self._spend(len(value))
        elif isinstance(value, GeneratorType):
            return self._one_by_one(value)
        elif isinstance(value, int):
            _check_bits(value.bit_length())
        else:
            _check_size(size := self.size(value))
            self._spend(size)
        return self.step(None, value)

    def _one_by_one(self, items: Iterable[Any]) -> Iterator[Any]:
        total = 0
        for item in items:
            _check_size(total := total + ITEM + self.size(item))
            yield self.step(None, item)

    def _listed(self, items: Any) -> Any:
        return list(items) if isinstance(items, Iterator) else items

    def _spend(self, size: int) -> None:
        self._built += size
        if size > MAX_CHARACTERS or self._built > self._max_built:
            _check_size(size)
            # A template may copy all that it has written at each turn.
            self._max_built = _MAX_BUILT + 8 * len(self._messages) * self.size(self._messages)
            if self._built > self._max_built:
                raise _refusal(f"builds texts of over {self._max_built:,} characters in all")


class _MeteredFormatter(SandboxedFormatter):
    """Measures what `str.format` is about to build."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(sandbox)
        self._sandbox, self._size = sandbox, 0

    def format_field(self, value: Any, format_spec: str) -> Any:
        self._size += self._sandbox.size(value) + format_widths(format_spec)
        _check_size(self._size)
        return self._sandbox.step(None, super().format_field(value, format_spec))


class _Metering(NodeTransformer):
    """Counts each turn of a loop and each macro, and measures the values that the syntax itself builds."""

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        first: Any = node.left
        terms = [node.right]
        while isinstance(first, nodes.Add):  # one call for a whole chain
            terms.insert(0, first.right)
            first = first.left
        return _through("_add", self.visit(first), *map(self.visit, terms))

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro):
            steps = nodes.Const(_MACRO_STEPS if isinstance(node, nodes.Macro) else 1)
            node.body.insert(0, nodes.ExprStmt(_through("_step", steps, steps), lineno=node.lineno))
            if isinstance(node, nodes.For) and node.test:
                node.test = _through("_step", node.test)
        elif isinstance(node, nodes.Output):
            node.nodes = [each if _is_plain(each) else _through("_text", each) for each in node.nodes]
        elif isinstance(node, nodes.Concat):
            return _through("_add", *(nodes.Concat([_through("_text", each)]) for each in node.nodes))
        elif isinstance(node, nodes.Call | nodes.Filter | nodes.Test) and node.dyn_args:
            node.dyn_args = _through("_spread", node.dyn_args)
        elif isinstance(node, nodes.Compare) and node.ops[0].op in ("in", "notin"):
            return _through("_step", node, nodes.Const(0))
        elif isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            is_dict = isinstance(node, nodes.Dict)
            items = [part for each in node.items for part in (each.iter_child_nodes() if is_dict else [each])]
            return node if all(map(_is_plain, items)) else _through("_built", node)
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _through("_built", node)
        return node


def _is_plain(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Const | nodes.TemplateData)


def _through(name: str, node: Any, *arguments: Any) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno or 1)


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise _refusal(f"builds a value of over {MAX_CHARACTERS:,} characters, or does as much work in one call")


def _check_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        raise _refusal(f"computes a number of over {_MAX_BITS:,} bits")


def _refusal(reason: str) -> UserError:
    return UserError(f"The chat template {reason}. Mend it, or set model.chat_template to another.")


def _predicted_size(
    name: str, value: Any, arguments: Sequence[Any], options: Mapping[str, Any], size: Callable[[Any], int]
) -> int:
    """Predicts the size of what a filter (whose name starts with a bar) or a method builds from `value`.

    Those that aren't named build at most a few times their input, in linear time, and are measured afterwards. For one
    that takes more than linear time, the number stands for its work.
    """
    if name not in _NAMED or not (arguments or options or name not in _SEARCHING):
        return 0
    given = [*arguments, *options.values()]
    numbers = [abs(each) for each in given if isinstance(each, int)]
    number, others = max(numbers, default=0), sum(map(size, given))
    length = len(value) if isinstance(value, str | bytes | list | tuple | range | dict) else 0
    text = value.decode("latin-1") if isinstance(value, bytes) else value if isinstance(value, str) else ""
    if name in _PADDING:
        return number
    if name in _QUADRATIC:
        return (size(value) + others) ** 2 // 16
    match name:
        case "|batch" | "|slice":
            return ITEM * length + (ITEM + others) * number
        case "|join":
            return size(value) + length * (ITEM + others)
        case "join":
            return others + (length + ITEM) * sum(len(each) for each in given if hasattr(each, "__len__"))
        case "|sum":
            return length * (size(value) // ITEM if any(isinstance(each, list | tuple) for each in given) else ITEM)
        case "|replace" | "replace":
            old, new = [*arguments, *(options[key] for key in ("old", "new") if key in options), "", ""][:2]
            text = text if isinstance(value, str | bytes) else str(value)
            return len(text) + (text.count(old) if isinstance(old, str) else len(text) + 1) * size(new)
        case "split" | "rsplit" | "splitlines":
            separator = next((each for each in given if isinstance(each, str)), None)
            pieces = text.count(separator) if separator else length // 2
            return max(ITEM * pieces, length * others // ITEM)
        case "expandtabs":
            return length + text.count("\t") * (number or 8)
        case "|indent":
            return ITEM * length // 2 if ITEM * length > 2**28 else (len(text.splitlines()) + 1) * (number + others)
        case "translate":
            table = given[0].values() if given and isinstance(given[0], dict) else given[0] if given else ()
            return length * max(map(size, table), default=1)
        case "%" | "|format":
            return _percent_size(str(value) if name == "|format" else text, given, others)
        case "|tojson":
            return _json_size(value, arguments, options, number) if others or number > 1 else 0
        case "|round":
            return number * 2**11  # it raises 10 to that power
        case "strftime":
            return others * 2**10
        case "fromkeys":
            return (ITEM + others) * max((len(each) for each in given[:1] if hasattr(each, "__len__")), default=0)
        case "generate_lorem_ipsum":
            return ITEM * 100 * math.prod(filter(None, numbers))
    return length * others // ITEM if name in _SEARCHING else length * (ITEM + others)


def format_widths(specification: str) -> int:
    """Returns the sum of the widths and precisions in a format's fields."""
    return sum(int(digits.lstrip("0")[:18] or 0) for digits in re.findall(r"\d+", specification))


def _percent_size(template: str, given: list[Any], size: int) -> int:
    if (count := template.count("%") + template.count(")")) > 2**20:
        return count * 2**10
    fields = " ".join(_PERCENT_FIELD.findall(template))
    values = [value for each in given for value in (each if isinstance(each, tuple) else [each])]
    widths = sum(abs(value) for value in values if isinstance(value, int)) if "*" in fields else 0
    return format_widths(fields) + widths + size * max(1, template.count("%("))


def _json_size(value: Any, arguments: Sequence[Any], options: Mapping[str, Any], indent: int) -> int:
    """Measures JSON as it is written, since indents and separators are repeated for every item."""
    settings = dict(zip(("ensure_ascii", "indent", "separators", "sort_keys"), arguments, strict=False)) | dict(options)
    total = indent
    if total < 2**27:
        for piece in json.JSONEncoder(**settings).iterencode(value):
            if (total := total + len(piece) + 8) > 2**27:
                break
    return total
