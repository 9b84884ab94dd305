"""Prints the oldest release that pyproject.toml allows of each dependency, extras included."""

import sys
import tomllib
from pathlib import Path

LEFT_OUT = ("dev", "llama-cpp")
"""The second compiles for minutes, and its tests skip without it."""

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = [names for extra, names in project["optional-dependencies"].items() if extra not in LEFT_OUT]
for requirement in sorted(set(project["dependencies"]).union(*extras)):
    if requirement.startswith(f"{project['name']}["):
        continue
    name, _, bound = requirement.partition(">=")
    if not bound:
        sys.exit(f"{requirement} has no lower bound. Give it one in pyproject.toml.")
    print(f"{name}=={bound}")
