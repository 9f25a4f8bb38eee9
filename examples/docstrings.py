"""Real English that every Python has: the docstrings of the standard library."""

import ast
import random
import sysconfig
from pathlib import Path


def load_docstrings() -> list[str]:
    """The docstrings of at least 70 characters from the top-level modules, in a fixed random order."""
    found = set()
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                found.add(ast.get_docstring(node) or "")
    docstrings = sorted(text for text in found if len(text) >= 70)
    random.Random(0).shuffle(docstrings)
    return docstrings
