"""Track the Python files of the user's that a recipe imports, so that an edit to one of them is noticed."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from thinner.core.digests import digest_file, is_library

_imported: dict[Path, dict[Path, str]] = {}
"""For each file that a recipe has run in this process, the digests that its imports had then."""


def imports_of(file: Path) -> list[Path]:
    """List the user's files that `file` imports, directly or not. Run it first: it may extend sys.path."""
    file = file.resolve()
    roots = [file.parent, *(Path(folder).resolve() for folder in sys.path)]
    found = [file]
    for source in found:  # which grows meanwhile
        for module in _imported_by(source, roots):
            if module not in found and not is_library(str(module)):
                found.append(module)
    _imported.setdefault(file, {module: digest_file(module) for module in found[1:]})
    return found[1:]


def forget_changed_modules() -> None:
    """Have Python import anew the modules of an earlier recipe, if any of them has been edited since."""
    for file, digests in list(_imported.items()):
        if any(digest_file(module) != digest for module, digest in digests.items()):
            del _imported[file]
            for name, module in list(sys.modules.items()):
                if Path(getattr(module, "__dict__", {}).get("__file__") or "").resolve() in digests:
                    del sys.modules[name]
                    package, _, child = name.rpartition(".")
                    getattr(sys.modules.get(package), "__dict__", {}).pop(child, None)


def _imported_by(source: Path, roots: list[Path]) -> Iterator[Path]:
    """Yield the files of the modules that a source imports anywhere, and of the packages around them."""
    with suppress(OSError, SyntaxError, ValueError):  # a file that is never imported need not be sound
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _files_of(alias.name, roots)
            elif isinstance(node, ast.ImportFrom):
                places = list(source.parents[node.level - 1 : node.level]) if node.level else roots
                for alias in node.names:
                    yield from _files_of(f"{node.module or ''}.{alias.name}".strip("."), places)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                name = next(iter(node.args), None)
                if isinstance(name, ast.Constant):
                    yield from _files_of(str(name.value), roots)


def _files_of(name: str, roots: list[Path]) -> Iterator[Path]:
    parts = name.split(".")
    for end in range(1, len(parts) + 1):
        stems = [root.joinpath(*parts[:end]) for root in roots]
        files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
        if file := next(filter(Path.is_file, files), None):
            yield file.resolve()
