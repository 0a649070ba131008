"""Downloads for projects that fetch their own files. Models and tokenizers come through `libai.hub`."""

import hashlib
import os
import shutil
import urllib.request
import uuid
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from libai.errors import DataError
from libai.files import cache_folder

PathLike = str | os.PathLike[str]
_TIMEOUT = 60  # seconds of silence


def get_md5(fname: PathLike) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with open(fname, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def download_file(out_path: PathLike, url: str, *, md5: str | None = None) -> None:
    """The file appears whole or not at all, so several ranks may fetch it at once."""
    target = Path(out_path).expanduser()
    if not _is_url(url):
        raise DataError(f"Cannot download {target.name}: its address must begin with http:// or https://.")
    # The address may hold a password or a signed query, so messages name only its host.
    what = f"{target.name} from {urlsplit(url).hostname}"
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response, partial.open("wb") as file:
            shutil.copyfileobj(response, file)
            if response.length:
                raise OSError(f"the last {response.length} bytes did not arrive")
        if md5 and (found := get_md5(partial)) != md5.lower():
            raise DataError(f"{what} has the MD5 sum {found}, not {md5}. Check the address and the sum.")
        partial.replace(target)
    except (OSError, HTTPException) as error:
        raise DataError(f"Cannot download {what}: {error}. Try again, or put the file at {target}.") from None
    finally:
        if partial.exists():
            partial.unlink()


def get_data_from_cache(url: str, cache_dir: PathLike | None = None, md5: str | None = None) -> str:
    """The path of the URL's file in `cache_dir`, under its own name. It is fetched unless a good copy is there."""
    if cache_dir is None:  # a folder for each address, since two may end in the same name
        cache_dir = cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16]
    path = Path(cache_dir, PurePosixPath(urlsplit(url).path).name or "index").expanduser()
    if not path.is_file() or md5 and get_md5(path) != md5.lower():
        download_file(path, url, md5=md5)
    return str(path)


def cached_path(url_or_filename: PathLike, cache_dir: PathLike | None = None) -> str:
    """A local path for a URL or for a file that exists."""
    name = os.fspath(url_or_filename)
    if _is_url(name):
        return get_data_from_cache(name, cache_dir)
    if not os.path.exists(path := os.path.expanduser(name)):
        raise DataError(f"There is no file {name}, and it is not an http or https address.")
    return path


def _is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))
