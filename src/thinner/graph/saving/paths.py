"""Keeping the names of this machine's folders out of saved results and reports."""

import os
import re
import shlex
from pathlib import Path

_AROUND_PATH = re.compile(r"(--?[\w-]+=)?(hf:)?(.+?)(:\w+)?", re.DOTALL)
"""An option and a hub may precede a path, and a function's name may follow it."""


def short_path(text: str) -> str:
    """Return a path from the working folder, or from ~, or else its last name. Other text is unchanged."""
    if not (match := _AROUND_PATH.fullmatch(text)):
        return text
    option, hub, typed, function = match.groups("")
    path, home, here = Path(os.path.abspath(typed)), Path.home(), Path.cwd()
    if not (os.path.exists(path) or (len(path.parts) > 2 and os.path.exists(Path(*path.parts[:2])))):
        return text
    if not (os.path.isabs(typed) or (home.name in Path(typed).parts and path.is_relative_to(home))):
        return text
    short = path.name
    if len(home.parts) > 1 and path.is_relative_to(home):
        short = Path("~", path.relative_to(home)).as_posix()
    if path.is_relative_to(here) and here not in home.parents:
        short = path.relative_to(here).as_posix()
    return f"{option}{hub}{short}{function}"


def short_command(command: str) -> str:
    """Return a command line with each path in it shortened."""
    return shlex.join(map(short_path, shlex.split(command)))


def without_home(content: bytes) -> bytes:
    """Return text in which ~ stands for the home folder, wherever a path starts with it."""
    home = Path.home()
    if len(home.parts) < 2:
        return content
    return re.sub(rb"(?<![\w./-])" + re.escape(os.fsencode(home)) + rb"(?![\w.-])", b"~", content)
