"""Runs a chat template in Jinja's sandbox, as transformers does, with limits on its work and on what it builds."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer
from transformers.utils.chat_template_utils import _compile_jinja_template

from tunecli.errors import UserError

MOST_STEPS = 2_000_000  # turns of loops, in one rendering
MOST_CHARACTERS = 2**27
_MACRO_STEPS, _MOST_BITS = 10, 2**16
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})


class Sandbox(ImmutableSandboxedEnvironment):
    """One template. Not for several threads at once."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        theirs = _compile_jinja_template("").environment
        extensions = [type(extension) for extension in theirs.extensions.values()]
        super().__init__(
            trim_blocks=theirs.trim_blocks, lstrip_blocks=theirs.lstrip_blocks, extensions=extensions, optimized=False
        )
        self.filters = theirs.filters | {"_counted": self._counted, "_spend": self._spend, "_bounded": _bounded}
        self._variables = {**theirs.globals, **variables}
        self._steps = 0
        self._template = self.from_string(_Metering().visit(self.parse(source)).set_environment(self))

    def render(self, **values: Any) -> str:
        self._steps = 0
        # Template.render would copy every global twice, which takes longer than a simple template does.
        context = Context(self, self._variables | values, None, self._template.blocks)
        pieces = list(self._template.root_render_func(context))
        _check_size(sum(map(len, pieces)))
        return "".join(pieces)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Short cuts for the two commonest look-ups, which the sandbox always allows."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                raise _refusal(f"computes a number of over {_MOST_BITS:,} bits")
        for sequence, count in ((left, right), (right, left)):
            if isinstance(sequence, Sized) and isinstance(count, int):
                _check_size(len(sequence) * count)
        return super().call_binop(context, operator, left, right)

    @pass_context  # which also keeps Jinja from calling it while compiling
    def _spend(self, _: Any, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise _refusal(f"takes over {MOST_STEPS:,} steps for one conversation")

    def _counted(self, items: Iterable[Any]) -> Iterable[Any]:
        if not hasattr(items, "__len__"):
            return self._one_by_one(items)
        self._spend(None, len(items))  # type: ignore[arg-type]
        return items

    def _one_by_one(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._spend(None, 1)
            yield item


class _Metering(NodeTransformer):
    """Counts each loop and macro, and measures each value that could feed its own growth."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_counted", node.iter)
        elif isinstance(node, nodes.Macro):
            node.body.insert(0, nodes.ExprStmt(_through("_spend", nodes.Const(_MACRO_STEPS)), lineno=node.lineno))
        elif isinstance(node, nodes.Assign) and not isinstance(node.node, nodes.Const):
            node.node = _through("_bounded", node.node)
        elif isinstance(node, nodes.Call):
            node.args = [_through("_bounded", arg) if isinstance(arg, _GROWING) else arg for arg in node.args]
        return node


_GROWING = (nodes.Add, nodes.Concat, nodes.Filter, nodes.Call)


def _through(name: str, node: Any) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno or 1)


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_size(size: int) -> None:
    if size > MOST_CHARACTERS:
        raise _refusal(f"builds a text of over {MOST_CHARACTERS:,} characters")


def _refusal(reason: str) -> UserError:
    return UserError(f"The chat template {reason}. Mend it, or set model.chat_template to another.")
