"""Naming a file of LiBai's configs/ from any folder, also where there is no checkout."""

import os

from libai.config.python_files import SHIPPED


def find_file(name: str, folder: str = "") -> str:
    """`name` if it exists or LiBai ships no such file. `x.py` and `configs/x.py` both name a shipped one."""
    shipped = SHIPPED / folder / name.removeprefix("configs/").removeprefix(f"{folder}/" if folder else "")
    return str(shipped) if not os.path.lexists(name) and os.path.isfile(shipped) else name
