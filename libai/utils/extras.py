"""What to tell a user who lacks an optional dependency."""

import shlex
import sys
from pathlib import Path

import libai


def needs_extra(extra: str) -> str:
    """The end of a sentence, with a command that fits this interpreter and this way of installing LiBai."""
    checkout = Path(libai.__file__).resolve().parents[1]
    target = ["-e", f"{checkout}[{extra}]"] if (checkout / "setup.py").is_file() else [f"libai[{extra}]"]
    return f"needs LiBai's `{extra}` extra: `{shlex.join([sys.executable, '-m', 'pip', 'install', *target])}`"
