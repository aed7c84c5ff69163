"""What a Python file imports, defines and opens, as far as its text tells."""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

ANY = "*"
"""Stands for a part of a string that is known only at run time."""
_PATH_CALLS = dict.fromkeys(("join", "joinpath", "with_name", "Path", "glob"), "") | {
    "rglob": "**/",
    "with_suffix": ANY,
}
"""Functions whose arguments are parts of a path, each with the pattern that goes before those."""


class Import(NamedTuple):
    """`from ..a import b` is `Import(2, ("a", "b"))`. The last parts may turn out to be attributes, or be `ANY`."""

    level: int
    parts: tuple[str, ...]

    @property
    def top(self) -> str:
        return self.parts[0]

    @classmethod
    def of(cls, name: str) -> "Import":
        """From a name such as `import_module` takes."""
        parts = [ANY if ANY in part else part for part in name.lstrip(".").split(".") if part]
        return cls(len(name) - len(name.lstrip(".")), tuple(parts[: parts.index(ANY) + 1] if ANY in parts else parts))


class Source:
    """One file's syntax. A file that does not parse is taken as empty: importing it will say what is wrong."""

    def __init__(self, text: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            self._tree = ast.Module([], [])
        self._nodes = list(_walk(self._tree))
        self.finds_files = bool(re.search(r"__file__|__path__|importlib.*resources|pkgutil", text))
        """Whether it can tell where it lies."""

    def imports(self) -> list[Import]:
        """Those of its statements, and of its calls of `import_module` and `pkgutil`."""
        found, bound, functions = [], dict[str, str](), {"import_module", "__import__"}
        for node in self._nodes:
            if isinstance(node, ast.Import):
                found += [Import.of(alias.name) for alias in node.names]
                bound |= {alias.asname or alias.name: alias.name for alias in node.names if "." not in alias.name}
            elif isinstance(node, ast.ImportFrom):
                module = Import.of(node.module or "").parts
                found += [Import(node.level, module if a.name == "*" else (*module, a.name)) for a in node.names]
                functions |= {alias.asname for alias in node.names if alias.asname and alias.name in functions}
        for node in self._nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in bound:
                found.append(Import(0, (bound[node.value.id], node.attr)))
            elif isinstance(node, ast.Call) and _name(node.func) in functions and (given := _arguments(node)):
                name, package = _pattern(given[0]), _pattern(given[1]) if given[1:] else ANY
                is_absolute = re.match(r"\.\w|\.\*", name) and ANY not in package
                found.append(Import.of(package + name if is_absolute else name))
        if any(_name(node) in ("iter_modules", "walk_packages") for node in self._nodes):
            found += [Import(each.level, (*each.parts, ANY)) for each in found]
        return [each for each in dict.fromkeys(found) if each.level or each.parts]

    def strings(self) -> list[str]:
        """Its short string constants."""
        constants = (node.value for node in self._nodes if isinstance(node, ast.Constant))
        return [value for value in constants if isinstance(value, str) and _is_short(value)]

    def defines(self, name: str) -> bool:
        """Whether the module may have the attribute `name`."""
        bound, queue = set[str](), list[ast.AST](self._tree.body)
        for node in queue:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                bound.add(node.name)
                continue
            if isinstance(node, ast.alias):
                bound.add(node.asname or node.name.partition(".")[0])
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                bound.add(node.id)
            queue += ast.iter_child_nodes(node)
        is_lazy = "__getattr__" in bound or "__all__" in bound
        return name in bound or "*" in bound or name.startswith("__") or (is_lazy and name in self.strings())

    def added_to_path(self) -> Iterator[str]:
        """For each folder that it adds to `sys.path`, the part of the path that is spelled out."""
        for node in self._nodes:
            changes = isinstance(node, ast.Call) and _name(node.func) in ("insert", "append")
            if changes and _name(getattr(node.func, "value", node)) == "path":  # type: ignore[attr-defined]
                constants = [each for each in ast.walk(node) if isinstance(each, ast.Constant)]
                constants.sort(key=lambda each: (each.lineno, each.col_offset))
                yield "/".join(each.value for each in constants if isinstance(each.value, str))

    def paths(self) -> list[str]:
        """Glob patterns for the strings that it uses as paths, and for those that look like a file's name."""
        found = [text for text in self.strings() if re.search(r"\w\.\w{1,8}$", text)]
        divisions = [node for node in self._nodes if _is_division(node)]
        inner = {node.left for node in divisions}
        found += [_pattern(node) for node in divisions if node not in inner]
        for node in self._nodes:
            if isinstance(node, ast.Call) and (name := _name(node.func)) in _PATH_CALLS:
                found.append(_PATH_CALLS[name] + "/".join(map(_pattern, node.args)))
            elif isinstance(node, ast.JoinedStr | ast.BinOp) and not _is_division(node):
                found += [text for text in [_pattern(node)] if text.startswith(f"{ANY}/")]
        relative = (text.removeprefix(f"{ANY}/") for text in found)
        return [text for text in dict.fromkeys(relative) if _is_short(text) and re.search(r"\w", text)]


def _walk(tree: ast.AST) -> Iterator[ast.AST]:
    """Every node but those that only run in a script or a type checker."""
    queue = [tree]
    for node in queue:
        yield node
        test = node.test if isinstance(node, ast.If) else None
        is_main = isinstance(test, ast.Compare) and ast.unparse(test) == "__name__ == '__main__'"
        is_skipped = test and (is_main or _name(test) == "TYPE_CHECKING")
        queue += node.orelse if is_skipped else ast.iter_child_nodes(node)  # type: ignore[attr-defined]


def _name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _is_division(node: ast.AST) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)


def _is_short(text: str) -> bool:
    return len(text) < 200 and text.isprintable()


def _pattern(node: ast.AST, depth: int = 20) -> str:
    """The string that an expression gives, with `ANY` for what is computed."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    if isinstance(node, ast.JoinedStr):
        return re.sub(r"\*+", ANY, "".join(map(_pattern, node.values)))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and depth:
        return re.sub(r"\*+", ANY, _pattern(node.left, depth - 1) + _pattern(node.right, depth - 1))
    if _is_division(node) and depth:
        return f"{_pattern(node.left, depth - 1)}/{_pattern(node.right, depth - 1)}"
    return ANY
