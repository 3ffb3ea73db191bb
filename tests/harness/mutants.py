"""Takes one statement out of a loaded module, for scripts/dev/mutation_check.py."""

import ast
import contextlib
import functools
import importlib
import inspect
import types


class _Blank(ast.NodeTransformer):
    def __init__(self, line):
        self.line = line
        self.scope = []
        self.found_in = None

    def visit_FunctionDef(self, node):
        self.scope.append(node.name)
        self.generic_visit(node)
        self.scope.pop()
        return node

    visit_ClassDef = visit_FunctionDef

    def visit_Expr(self, node):
        if node.lineno != self.line:
            return node
        self.found_in = list(self.scope)
        return ast.copy_location(ast.Pass(), node)


def without_statement(place):
    """`place` is "module:line", or None to change nothing."""
    if place is None:
        return contextlib.nullcontext()
    name, line = place.split(":")
    module = importlib.import_module(name)
    blank = _Blank(int(line))
    code = compile(blank.visit(ast.parse(inspect.getsource(module))), module.__file__, "exec")
    for scope in blank.found_in:
        code = next(c for c in code.co_consts if isinstance(c, types.CodeType) and c.co_name == scope)
    return _with_code(inspect.unwrap(functools.reduce(getattr, blank.found_in, module)), code)


@contextlib.contextmanager
def _with_code(function, code):
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original
