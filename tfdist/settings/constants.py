"""The originals' settings files: a Python module of constants, or the table of them that DL2 writes.

A module is parsed and never run. It may hold literals, arithmetic, comparisons, `if` and `append`.
"""

import ast
import contextlib
import operator
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tfdist.console import log
from tfdist.errors import UserError
from tfdist.settings.base import Settings
from tfdist.settings.fields import ValueParser, flag_text
from tfdist.settings.flagfiles import read_text

_SUFFIXES = (".py", ".config")
_LARGEST = 1e100
_LONGEST = 5_000
_MAX_CHARACTERS = 100_000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


class _Quotient(float):
    """The result of `/`, which Python 2 rounded down between whole numbers."""


def holds_constants(path: Path) -> bool:
    """Whether a file is an original's. A flagfile may have any name, but its lines begin with a dash."""
    return path.suffix.lower() in _SUFFIXES and not re.search(r"^[ \t]*--?[A-Za-z]", read_text(path), re.MULTILINE)


def warn_if_unused(settings_class: type[Settings], read: Sequence[Path]) -> None:
    """The originals read their settings from the working folder, so their users expect edits there to count."""
    if any(path.suffix.lower() in _SUFFIXES for path in read):
        return
    for path in map(Path, settings_class.constants_files):
        with contextlib.suppress(UserError):  # It is absent, or another program's.
            if settings_class.spellings().keys() & set(re.findall(r"^\w+", read_text(path).lower(), re.MULTILINE)):
                log.info(f"{path} is here and is not used. --flagfile={path} reads it.")


def read_constants(path: Path, settings_class: type[Settings]) -> list[str]:
    """The file's constants as flags. It says which names it leaves out."""
    text, names = read_text(path), settings_class.spellings()
    if len(text) > _MAX_CHARACTERS:
        raise UserError(f"{path} is not a file of constants: it has more than {_MAX_CHARACTERS:,} characters")
    values, unknown = _module(path, text) if path.suffix.lower() == ".py" else (_table(text), [])
    written = {name.lower(): name for name in values}
    try:
        translated = settings_class.from_constants({key: values[name] for key, name in written.items()})
    except (TypeError, LookupError) as error:
        raise UserError(f"{path} has a constant of the wrong shape: {error}") from None
    arguments, unused = [], []
    for spelling, value in translated.items():
        if (name := names.get(spelling)) is None:
            unused.append(written.get(spelling, spelling))
        elif not settings_class.flags()[name].inert and name not in ("job_name", "task_index"):
            is_whole = isinstance(value, _Quotient) and ValueParser(settings_class, name).kind is int
            arguments.append(f"--{name}={flag_text(int(value) if is_whole else value)}")
    if not arguments:
        raise UserError(f"{path} sets none of this command's flags")
    if unknown:
        log.info(f"{path}: skipped what is imported or derived: {', '.join(dict.fromkeys(unknown))}.")
    if left := [f"--{names[name.lower()]}" for name in dict.fromkeys(unknown) if name.lower() in names]:
        log.info(f"{path}: so it does not set {', '.join(left)}.")
    if unused:
        log.info(f"{path}: skipped what is no flag of this command: {', '.join(unused)}.")
    return arguments


def _table(text: str) -> dict[str, Any]:
    """A name and a value on each line. Text has no quotes."""
    values = {}
    for name, rest in re.findall(r"^[ \t]*(\w+)[ \t]*[=:]?(.*)", text.replace("\xa0", " "), re.MULTILINE):
        value = rest.strip()
        try:
            is_literal = value.startswith(("[", "(")) or value == "None"
            values[name] = _bounded(ast.literal_eval(value)) if is_literal else value
        except (OverflowError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            values[name] = value
    return values


def _module(path: Path, text: str) -> tuple[dict[str, Any], list[str]]:
    """The constants that a module would end with, and what was skipped."""
    values: dict[str, Any] = {}
    skipped: list[str] = []
    try:
        _follow(ast.parse(text).body, values, skipped)
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError):
        raise UserError(f"{path} is not a module of constants") from None
    return values, [name for name in skipped if name not in values]


def _follow(statements: Sequence[ast.stmt], values: dict[str, Any], skipped: list[str]) -> None:
    for statement in statements:
        try:
            match statement:
                case ast.Assign(targets, value) if all(isinstance(target, ast.Name) for target in targets):
                    values.update(dict.fromkeys(map(ast.unparse, targets), _value(value, values)))
                case ast.Assign([ast.Tuple(targets)], value):
                    values.update(zip(map(ast.unparse, targets), _value(value, values), strict=True))
                case ast.AnnAssign(ast.Name(name), _, value) if value:
                    values[name] = _value(value, values)
                case ast.AugAssign(ast.Name(name), operation, value):
                    values[name] = _value(ast.BinOp(ast.Name(name), operation, value), values)
                case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [item])):
                    values[name] = _bounded([*values[name], _value(item, values)])
                case ast.If(test, body, orelse):
                    _follow(body if _value(test, values) else orelse, values, skipped)
                case ast.Import(names) | ast.ImportFrom(_, names):
                    skipped += [f"import {alias.name}" for alias in names]
                case ast.Assert() | ast.Pass() | ast.Expr(ast.Constant()):
                    pass
                case _:
                    raise ValueError("only running the file would tell")
        except OverflowError:
            raise SyntaxError("a value is too large to be a setting", ("", statement.lineno, 0, "")) from None
        except (ArithmeticError, LookupError, TypeError, ValueError):
            # Whatever the statement might have set is now unknown, even if an earlier line gave it a value.
            changed = _names_set_by(statement, values)
            skipped += changed or [f"line {statement.lineno}"]
            for name in changed:
                values.pop(name, None)


def _names_set_by(statement: ast.stmt, values: dict[str, Any]) -> list[str]:
    names: list[str] = []
    local: set[ast.AST] = set()
    for node in ast.walk(statement):
        match node:
            case ast.comprehension(target):
                local.update(ast.walk(target))
            case _ if node in local:
                pass
            case ast.Name(name, ast.Store()) | ast.Subscript(ast.Name(name), _, ast.Store()):
                names.append(name)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))) if isinstance(values.get(name), list):
                names.append(name)
    return names


def _value(node: ast.expr, values: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return _bounded(value)
        case ast.Name(name):
            return values[name]
        case ast.List(items) | ast.Tuple(items):
            return _bounded([_value(item, values) for item in items])
        case ast.Subscript(items, index):
            return _value(items, values)[_value(index, values)]
        case ast.UnaryOp(operation, operand):
            return _OPERATORS[type(operation)](_value(operand, values))
        case ast.BinOp(left, operation, right):
            return _arithmetic(operation, _value(left, values), _value(right, values))
        case ast.Compare(left, [comparison], [right]):
            return _OPERATORS[type(comparison)](_value(left, values), _value(right, values))
        case ast.BoolOp(operation, [*operands, last]):
            for operand in operands:
                if bool(result := _value(operand, values)) == isinstance(operation, ast.Or):
                    return result
            return _value(last, values)
        case ast.IfExp(test, body, orelse):
            return _value(body if _value(test, values) else orelse, values)
        case ast.Call(ast.Name("int" | "float" as kind), [operand], []):
            return {"int": int, "float": float}[kind](_value(operand, values))
    raise ValueError("only running the file would tell")


def _arithmetic(operation: ast.operator, left: Any, right: Any) -> Any:
    apply = _OPERATORS[type(operation)]
    if not isinstance(left, int | float) or not isinstance(right, int | float):
        if not isinstance(operation, ast.Add):
            raise ValueError("only running the file would tell")
        return _bounded(left + right)
    if not abs(apply(float(left), float(right))) <= _LARGEST:  # In floats first, where 9**9**9 fails at once.
        raise OverflowError
    result = apply(left, right)
    return _Quotient(result) if isinstance(operation, ast.Div) else result


def _bounded(value: Any) -> Any:
    """Refuses a long text or list, since a file that doubles one on every line would fill the memory."""
    length = 0
    for item in value if isinstance(value, list) else [value]:
        if (length := length + len(str(item)) + 2) > _LONGEST:
            raise OverflowError
    return value
