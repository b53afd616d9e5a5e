"""Translate the outer loops of a kernel from Python's syntax tree to LLVM instructions.

A kernel may use assignments, ``if``, ``while``, ``for`` over a ``range`` or a tuple, ``break``,
``continue`` and ``return``; tuples and records; indices into pointers; the functions in ``scalars``; and
other kernels, primitives, and plain functions, which are translated in place. Anything else is a
``TypeError`` that names the line.

A variable holds a number, a pointer, any constant, or a tuple of those. Where paths meet, numbers take
their common type, and a variable that is missing on one path, or of another sort, is no longer defined.
Only the side of a branch that a constant selects is translated.
"""

import ast
import builtins
import functools
import inspect
import operator
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from subpixel.cpu.kernels import bridge, scalars
from subpixel.cpu.kernels.scalars import Row, apply, converted, is_number, truth
from subpixel.cpu.kernels.vector import I64, Pointer, Value, build, select

_OPERATORS: dict[type, Callable[..., object]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.UAdd: operator.pos, ast.USub: operator.neg, ast.Not: operator.not_, ast.Invert: operator.invert,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip
_UNROLLED = 4  # the longest range of constants that is written out
_RESULT = "the result"  # is kept among the variables


class _Mismatch(TypeError):
    """Values of different sorts meet."""


class _Untranslatable(TypeError):
    """Has the place in its message."""


class _Path(NamedTuple):
    """A block that still lacks its last instruction, and the variables at its end."""

    block: ir.Block
    variables: dict[str, Any]


def call(native: bridge.Native, *arguments: Any, **keywords: Any) -> Any:
    """Write a call of a kernel or a primitive. Its body is written once for each set of argument types."""
    if keywords:
        arguments = inspect.signature(native.function).bind(*arguments, **keywords).args
    if native.is_primitive:
        arguments = _mapped(lambda x: scalars.widened(x) if is_number(x) else x, arguments)
    if native.inline:
        return _body(native, arguments)

    builder, arguments = build.builder, _mapped(lambda x: converted(x) if is_number(x) else x, arguments)
    raws, key = _raws(arguments), (native, repr(_mapped(_type_of, arguments)))
    if key not in build.functions:
        kind = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), *[raw.type for raw in raws]])
        name = builder.module.get_unique_name(f"subpixel_{native.function.__name__}_")
        bridge.begin(function := ir.Function(builder.module, kind, name))
        if native.is_primitive:
            function.attributes.add("noinline")
        result = _body(native, _rebuilt(arguments, iter(function.args[1:])))
        for index, raw in enumerate(_raws(result)):  # The caller lends a word for each part of the result.
            (Pointer(function.args[0], I64) + index).store(Value(raw))
        build.builder.ret_void()
        build.builder, build.functions[key] = builder, (function, result)
    function, result = build.functions[key]
    with builder.goto_entry_block():
        words = Pointer(builder.alloca(I64, len(_raws(result))), I64)
    builder.call(function, [words.raw, *raws])
    return _rebuilt(result, ((words + at).of(raw.type)[0].raw for at, raw in enumerate(_raws(result))))


def _body(native: bridge.Native, arguments: Sequence[Any]) -> Any:
    if not native.is_primitive:
        return _Translator(native.function).result_for(arguments)
    result = native.function(*map(_with_rows_read, arguments))
    return (
        result.raw.constant if isinstance(result, Value) and isinstance(result.raw, ir.Constant) else result
    )


def _with_rows_read(value: Any) -> Any:
    if isinstance(value, Row):
        return bridge.row_of(value.record, value.start, 0)
    return _like(value, map(_with_rows_read, value)) if isinstance(value, tuple) else value


def _like(model: tuple[Any, ...], parts: Iterable[Any]) -> tuple[Any, ...]:
    return getattr(model, "_make", tuple)(parts)


def _mapped(function: Callable[..., Any], *values: Any) -> Any:
    """Apply ``function`` to the matching leaves of nested tuples."""
    first = values[0]
    if not any(isinstance(value, tuple) for value in values):
        return function(*values)
    if any(type(value) is not type(first) for value in values) or len(set(map(len, values))) > 1:
        raise _Mismatch("tuples of different kinds meet")
    return _like(first, (_mapped(function, *parts) for parts in zip(*values, strict=True)))


def _type_of(leaf: object) -> object:
    return f"{type(leaf).__name__} of {leaf.kind}" if isinstance(leaf, (Value, Pointer)) else leaf


def _raws(value: Any) -> list[ir.Value]:
    """List the leaves that exist at run time."""
    if isinstance(value, tuple):
        return [raw for part in value for raw in _raws(part)]
    return [value.raw] if isinstance(value, (Value, Pointer)) else []


def _rebuilt(model: Any, raws: Iterator[ir.Value]) -> Any:
    def replaced(leaf: object) -> object:
        if isinstance(leaf, Pointer):
            return Pointer(next(raws), leaf.kind)
        return Value(next(raws)) if isinstance(leaf, Value) else leaf

    return _mapped(replaced, model)


def _common(*leaves: Any) -> Any:
    """Return a value of the type that can hold each of these."""
    if all(map(is_number, leaves)):
        return converted(0, scalars.kind_of(*leaves))
    if any(_type_of(leaf) != _type_of(leaves[0]) for leaf in leaves):
        raise _Mismatch("values of different sorts meet")
    return leaves[0]


def _cast(value: Any, model: Any) -> Any:
    return _mapped(lambda leaf, like: converted(leaf, like.kind) if is_number(leaf) else leaf, value, model)


def _new_phis(model: Any) -> Any:
    return _rebuilt(model, (build.builder.phi(raw.type) for raw in _raws(model)))


def _enter(block: ir.Block, phis: dict[str, Any], paths: Iterable[_Path]) -> None:
    """End each path with a jump to ``block``, whose phi nodes receive its variables."""
    for path in paths:
        build.builder.position_at_end(path.block)
        for name, model in phis.items():
            for phi, raw in zip(_raws(model), _raws(_cast(path.variables[name], model)), strict=True):
                phi.add_incoming(raw, path.block)
        build.builder.branch(block)


def _models(names: Iterable[str], paths: Sequence[_Path]) -> dict[str, Any]:
    """Return the common type of each of these variables, if it has one on these paths."""
    models = {}
    for name in names:
        try:
            models[name] = _mapped(_common, *[path.variables[name] for path in paths])
        except (KeyError, _Mismatch):
            continue
    return models


@functools.cache
def _syntax(function: Callable[..., object]) -> ast.FunctionDef:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


class _Translator:
    """Writes one function's body. Each kind of node has a method of its name, as in ``ast.NodeVisitor``."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function, self.code = function, function.__code__
        self.variables: dict[str, Any] = {}
        self.is_reached = True
        self.jumps: dict[type, list[_Path]] = {ast.Return: [], ast.Break: [], ast.Continue: []}

    def result_for(self, arguments: Sequence[Any]) -> Any:
        given = inspect.signature(self.function).bind(*arguments)
        given.apply_defaults()
        self.variables = dict(given.arguments)
        self.run([*_syntax(self.function).body, ast.Return(None, lineno=1)])
        self.join(self.jumps[ast.Return])
        return self.take_result()

    def visit(self, node: Any) -> Any:
        try:
            if not hasattr(self, name := f"visit_{type(node).__name__}") or _is_unknown(node):
                raise TypeError(f"a kernel cannot contain `{ast.unparse(node).splitlines()[0]}`")
            return getattr(self, name)(node)
        except _Untranslatable:
            raise
        except (TypeError, AttributeError, LookupError, ValueError) as error:
            line = self.code.co_firstlineno + node.lineno - 1
            raise _Untranslatable(f"{self.code.co_filename}:{line}: {error}") from error

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if self.is_reached:
                self.visit(statement)

    # ---- Paths

    def leave(self) -> list[_Path]:
        """Return the current path, if there is one, for a later ``join``."""
        paths, self.is_reached = [_Path(build.builder.block, self.variables)] * self.is_reached, False
        return paths

    def join(self, paths: Sequence[_Path]) -> None:
        """Go on where these paths meet."""
        self.is_reached = bool(paths)
        if not paths:
            return
        (block, first), others = paths[0], paths[1:]
        same = {name: x for name, x in first.items() if all(p.variables.get(name, p) is x for p in others)}
        phis = {}
        if others:
            build.builder.position_at_end(block := build.builder.append_basic_block())
            models = _models([name for name in first if name not in same], paths)
            phis = {name: _new_phis(model) for name, model in models.items()}
            _enter(block, phis, paths)
        build.builder.position_at_end(block)
        self.variables = same | phis

    def fork(self, condition: Any) -> tuple[list[_Path], list[_Path]]:
        """Return the paths on which the condition holds, and on which it does not."""
        condition, builder = truth(condition), build.builder
        if isinstance(condition, bool):
            return (self.leave(), []) if condition else ([], self.leave())
        yes, no = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(condition.raw, yes, no)
        return [_Path(yes, self.variables)], [_Path(no, self.variables)]

    def choose(self, condition: Any, *sides: Callable[[], Any]) -> Any:
        """Write both sides of a branch, and return the value of the one that is taken."""
        ends = []
        for paths, side in zip(self.fork(condition), sides, strict=True):
            self.join(paths)
            if paths:
                value = side()
                self.variables = self.variables | {_RESULT: value}
                ends += self.leave()
        self.join(ends)
        return self.take_result() if ends else None

    def take_result(self) -> Any:
        if _RESULT not in self.variables:
            raise TypeError("the result is of different sorts on different paths")
        return self.variables.pop(_RESULT)

    def round(self, body: Sequence[ast.stmt]) -> list[_Path]:
        """Write a loop's body, go on from where its next round would start, and return its breaks."""
        outer = self.jumps
        self.jumps = {ast.Return: outer[ast.Return], ast.Break: [], ast.Continue: []}
        self.run(body)
        jumps, self.jumps = self.jumps, outer
        self.join(jumps[ast.Continue] + self.leave())
        return jumps[ast.Break]

    def loop(self, node: ast.For | ast.While, goes_on: Callable[[], Any], *own: str) -> None:
        """Write a loop. If a round changes the type of a variable, write it again with the wider type."""
        stored = {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        builder, (before,) = build.builder, self.leave()
        kept = {name: x for name, x in before.variables.items() if name not in (*stored, *own)}
        models = _models([name for name in before.variables if name not in kept], [before])
        blocks, returns = len(builder.function.blocks), len(self.jumps[ast.Return])
        while True:
            builder.position_at_end(head := builder.append_basic_block())
            phis = {name: _new_phis(model) for name, model in models.items()}
            self.join([_Path(head, kept | phis)])
            inside, done = self.fork(goes_on())
            self.join(inside)
            done += self.round(node.body)
            again = self.leave()
            models = _models(phis, [_Path(head, phis), *again])
            if all(name in models and _types(models[name]) == _types(phis[name]) for name in phis):
                break
            del builder.function.blocks[blocks:], self.jumps[ast.Return][returns:]
        _enter(head, phis, [before, *again])
        self.join(done)

    # ---- Statements

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self.assign(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.assign(node.target, self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        function = _OPERATORS[type(node.op)]
        if isinstance(node.target, ast.Subscript):
            place = self.visit(node.target.value), self.visit(node.target.slice)
            scalars.store(*place, apply(function, scalars.load(*place), self.visit(node.value)))
        else:
            self.assign(node.target, apply(function, self.visit(node.target), self.visit(node.value)))

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        elif isinstance(target, ast.Subscript):
            scalars.store(self.visit(target.value), self.visit(target.slice), value)
        elif isinstance(target, ast.Tuple) and isinstance(value, tuple):
            parts = _with_rows_read(value) if isinstance(value, Row) else value
            for inner, part in zip(target.elts, parts, strict=True):
                self.assign(inner, part)
        else:
            raise TypeError(f"a kernel cannot assign this to `{ast.unparse(target)}`")

    def visit_If(self, node: ast.If) -> None:
        self.choose(self.visit(node.test), lambda: self.run(node.body), lambda: self.run(node.orelse))

    def visit_While(self, node: ast.While) -> None:
        self.loop(node, lambda: self.visit(node.test))

    def visit_For(self, node: ast.For) -> None:
        items = self.visit(node.iter)
        if isinstance(items, slice):
            return self.count(node, items)
        done = []
        for item in _with_rows_read(items) if isinstance(items, Row) else tuple.__iter__(items):
            if self.is_reached:
                self.assign(node.target, item)
                done += self.round(node.body)
        self.join(done + self.leave())

    def count(self, node: ast.For, bounds: slice) -> None:
        counter = f"the counter at {node.lineno}"

        def goes_on() -> Value:
            index = self.variables[counter]
            self.assign(node.target, index)
            self.variables[counter] = apply(operator.add, index, bounds.step)
            if isinstance(bounds.step, int):
                return index < bounds.stop if bounds.step > 0 else index > bounds.stop
            return select(bounds.step > 0, index < bounds.stop, index > bounds.stop)

        self.variables[counter] = bounds.start
        self.loop(node, goes_on, counter)
        for name in counter, *[x.id for x in ast.walk(node.target) if isinstance(x, ast.Name)]:
            self.variables.pop(name, None)

    def visit_Return(self, node: ast.Return) -> None:
        self.variables = {_RESULT: node.value and self.visit(node.value)}
        self.visit_Break(node)

    def visit_Break(self, node: ast.stmt) -> None:
        self.jumps[type(node)] += self.leave()

    visit_Continue = visit_Break

    # ---- Expressions

    def visit_Constant(self, node: ast.Constant) -> object:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id in self.variables:
            return self.variables[node.id]
        if node.id in self.code.co_varnames:
            raise TypeError(f"{node.id} is not defined on every path to here, or not as one sort of value")
        scope = self.function.__globals__
        return scope[node.id] if node.id in scope else getattr(builtins, node.id)

    def visit_Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(map(self.visit, node.elts))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        if isinstance(owner, Row):
            return scalars.load(owner.start, owner.record._fields.index(node.attr))
        return getattr(owner, node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        owner, index = self.visit(node.value), self.visit(node.slice)
        if isinstance(owner, Row):
            owner = _with_rows_read(owner)
        return scalars.load(owner, index) if isinstance(owner, Pointer) else tuple.__getitem__(owner, index)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return apply(_OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return apply(_OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_Compare(self, node: ast.Compare) -> Any:
        def from_link(index: int, left: Any) -> Any:
            holds = apply(
                _OPERATORS[type(node.ops[index])], left, right := self.visit(node.comparators[index])
            )
            if index + 1 == len(node.ops):
                return holds
            return self.choose(holds, lambda: from_link(index + 1, right), lambda: False)

        return from_link(0, self.visit(node.left))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        def from_operand(index: int) -> Any:
            value = self.visit(node.values[index])
            if index + 1 == len(node.values):
                return value
            sides = (lambda: from_operand(index + 1)), (lambda: value)
            return self.choose(value, *(sides if isinstance(node.op, ast.And) else sides[::-1]))

        return from_operand(0)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        test = self.visit(node.test)
        return self.choose(test, lambda: self.visit(node.body), lambda: self.visit(node.orelse))

    def visit_Call(self, node: ast.Call) -> Any:
        function, arguments = self.visit(node.func), [*map(self.visit, node.args)]
        keywords = {str(keyword.arg): self.visit(keyword.value) for keyword in node.keywords}
        if isinstance(function, bridge.Native):
            return call(function, *arguments, **keywords)
        if hasattr(function, "_fields") or getattr(function, "__name__", "") == "_replace":
            return function(*arguments, **keywords)
        if function is range:
            return _range(*arguments, **keywords)
        if inspect.isfunction(function) and function not in scalars.FUNCTIONS:
            return call(bridge.Native(function, is_primitive=False, inline=True), *arguments, **keywords)
        return apply(function, *arguments, **keywords)


def _is_unknown(node: ast.AST) -> bool:
    """Say whether a node of a known kind has a part that kernels lack."""
    operators = [getattr(node, "op", None), *getattr(node, "ops", ())]
    if any(each and type(each) not in (*_OPERATORS, ast.And, ast.Or) for each in operators):
        return True
    return isinstance(node, (ast.For, ast.While)) and bool(node.orelse)


def _types(value: Any) -> Any:
    return _mapped(_type_of, value)


def _range(*bounds: Any) -> tuple[int, ...] | slice:
    """Return the numbers of a short range of constants, and otherwise its bounds."""
    if scalars.kind_of(0, *bounds) != I64:
        raise TypeError("range takes integers")
    if all(isinstance(bound, int) for bound in bounds) and len(range(*bounds)) <= _UNROLLED:
        return tuple(range(*bounds))
    start, stop, step = (*bounds, 1)[:3] if len(bounds) > 1 else (0, *bounds, 1)
    step = step if isinstance(step, int) else scalars.widened(step)
    return slice(scalars.widened(start), scalars.widened(stop), step)
