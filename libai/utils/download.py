"""One file from a URL into a folder."""

import os
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from libai.errors import DataError
from libai.utils.file_utils import PathLike, download_file


def download(url: str, dir: PathLike, *, filename: str | None = None, progress: bool = True) -> str:
    """The path of the URL's file in `dir`, under `filename` or its own name. A file that is there is kept."""
    if not (filename := filename or PurePosixPath(urlsplit(url).path).name):
        raise DataError(
            f"The address on {urlsplit(url).hostname} does not end in a file's name. Give filename."
        )
    path = os.path.join(os.path.expanduser(dir), filename)
    if not os.path.isfile(path):
        download_file(path, url, progress=progress)
    return path
