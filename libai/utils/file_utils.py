"""Downloads for projects that fetch their own files. Models and tokenizers come through `libai.hub`."""

import functools
import hashlib
import json
import os
import shutil
import urllib.request
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import urlsplit

from tqdm import tqdm

from libai.errors import DataError, UnavailableFileError
from libai.files import cache_folder
from libai.utils.extras import needs_extra

PathLike = str | os.PathLike[str]
Proxies = Mapping[str, str] | None  # a proxy's address for each scheme; None follows the environment
_TIMEOUT = 60  # seconds of silence
_BLOCK = 1 << 20


def get_md5(fname: PathLike) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with open(fname, "rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest()


def download_file(
    out_path: PathLike, url: str, *, md5: str | None = None, proxies: Proxies = None, progress: bool = False
) -> None:
    """The file appears whole or not at all, so several ranks may fetch it at once."""
    target = Path(out_path).expanduser()
    if not _is_url(url):
        raise DataError(
            f"Cannot download {target.name}: its address must begin with http://, https:// or s3://."
        )
    # The address may hold a password or a signed query, so messages name only its host.
    what = f"{target.name} from {urlsplit(url).hostname}"
    try:
        with _appearing_whole(target) as partial:
            with partial.open("wb") as file:
                s3_get(url, file, proxies) if _is_s3(url) else http_get(url, file, proxies, progress=progress)
            if md5 and (found := get_md5(partial)) != md5.lower():
                raise DataError(f"{what} has the MD5 sum {found}, not {md5}. Check the address and the sum.")
    except (OSError, HTTPException) as error:
        raise UnavailableFileError(
            f"Cannot download {what}: {error}. Try again, or put the file at {target}."
        ) from None


def _also_in_the_originals_order(function: Callable[..., str]) -> Callable[..., str]:
    """The original LiBai takes `force_download` third and `md5` fourth. A flag cannot be mistaken for a sum."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> str:
        if len(args) == 4 or (len(args) == 3 and (isinstance(args[2], int) or "md5" in kwargs)):
            return function(*args[:2], *args[3:], force_download=args[2], **kwargs)
        return function(*args, **kwargs)

    return call


@_also_in_the_originals_order
def get_data_from_cache(
    url: str, cache_dir: PathLike | None = None, md5: str | None = None, *, force_download: bool = False
) -> str:
    """The path of the URL's file in `cache_dir`, under its own name. It is fetched unless a good copy is there."""
    path = _under_own_name(url, cache_dir)
    if force_download or not path.is_file() or md5 and get_md5(path) != md5.lower():
        download_file(path, url, md5=md5)
    return str(path)


def cached_path(
    url_or_filename: PathLike,
    cache_dir: PathLike | None = None,
    force_download: bool = False,
    proxies: Proxies = None,
) -> str:
    """A local path for a URL, which is fetched once, or for a file that exists."""
    name = os.fspath(url_or_filename)
    if not _is_url(name):
        if not os.path.exists(local := os.path.expanduser(name)):
            raise UnavailableFileError(
                f"There is no file {name}, and it is not an http, https or s3 address."
            )
        return local
    path, address = _under_own_name(name, cache_dir), url_to_filename(name)
    source = path.with_name(f".{path.name}.source")
    if path.is_file() and source.is_file() and source.read_text("ascii") != address:
        path = path.parent / address[:16] / path.name  # the name is taken by another address's file
        source = path.with_name(source.name)
    if force_download or not path.is_file():
        download_file(path, name, proxies=proxies)
        with _appearing_whole(source) as partial:
            partial.write_text(address, "ascii")
    return str(path)


def get_from_cache(
    url: str, cache_dir: PathLike | None = None, force_download: bool = False, proxies: Proxies = None
) -> str:
    """A local copy that is fetched again when the server's ETag changes. Offline, the newest copy will do."""
    folder = _cache(cache_dir)
    try:
        etag = s3_etag(url, proxies) if _is_s3(url) else _http_etag(url, proxies)
    except (OSError, HTTPException):
        etag, copies = (
            None,
            [path for path in folder.glob(f"{url_to_filename(url)}*") if path.suffix != ".json"],
        )
        if copies and not force_download:
            return str(max(copies, key=os.path.getmtime))
    path = folder / url_to_filename(url, etag)
    if force_download or not path.is_file():
        download_file(path, url, proxies=proxies)
        with _appearing_whole(Path(f"{path}.json")) as partial:
            partial.write_text(json.dumps({"url": url, "etag": etag}), "utf-8")
    return str(path)


def url_to_filename(url: str, etag: str | None = None) -> str:
    """The name under which `get_from_cache` keeps one version of a URL's file."""
    return ".".join(hashlib.sha256(part.encode()).hexdigest() for part in filter(None, (url, etag)))


def filename_to_url(filename: str, cache_dir: PathLike | None = None) -> tuple[str, str | None]:
    """The URL and ETag of a file that `get_from_cache` fetched."""
    path = _cache(cache_dir) / filename
    if not path.is_file() or not (record := Path(f"{path}.json")).is_file():
        raise UnavailableFileError(f"{path} is not a file that get_from_cache has fetched.")
    origin = json.loads(record.read_bytes())
    return origin["url"], origin["etag"]


def http_get(url: str, temp_file: IO[bytes], proxies: Proxies = None, *, progress: bool = False) -> None:
    """Write the URL's content into an open file."""
    with (
        _open(url, "GET", proxies) as response,
        tqdm(total=response.length, unit="B", unit_scale=True, disable=not progress) as bar,
    ):
        while block := response.read(_BLOCK):
            temp_file.write(block)
            bar.update(len(block))
        if response.length:
            raise OSError(f"the last {response.length} bytes did not arrive")


def split_s3_path(url: str) -> tuple[str, str]:
    """The bucket and the key of `s3://bucket/key`."""
    bucket, _, key = url.partition("://")[2].partition("/")
    if not bucket or not key:
        raise DataError(f"{url} is not an S3 address, which looks like s3://bucket/key.")
    return bucket, key


def s3_request(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function of an S3 address, so that botocore's errors become an OSError that names the address."""

    @functools.wraps(func)
    def call(url: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return func(url, *args, **kwargs)
        except Exception as error:
            if isinstance(error, FileNotFoundError) or type(error).__module__.startswith("botocore."):
                reason = "there is no such object" if isinstance(error, FileNotFoundError) else error
                raise UnavailableFileError(f"Cannot read {url}: {reason}") from None
            raise

    return call


@s3_request
def s3_etag(url: str, proxies: Proxies = None) -> str:
    return _s3(proxies).info("/".join(split_s3_path(url)))["ETag"]


@s3_request
def s3_get(url: str, temp_file: IO[bytes], proxies: Proxies = None) -> None:
    """Write an S3 object into an open file. The credentials and the endpoint are AWS's usual settings."""
    with _s3(proxies).open("/".join(split_s3_path(url)), "rb") as source:
        shutil.copyfileobj(source, temp_file, _BLOCK)


def _s3(proxies: Proxies) -> Any:
    try:
        import s3fs
    except ImportError:
        raise DataError(f"An s3:// address {needs_extra('s3')}.") from None
    options = {"proxies": dict(proxies)} if proxies else {}
    return s3fs.S3FileSystem(config_kwargs=options, use_listings_cache=False, skip_instance_cache=True)


def _open(url: str, method: str, proxies: Proxies) -> Any:
    if not _is_url(url):  # urllib would also open a local file
        raise DataError("The address of a download must begin with http:// or https://.")
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler(None if proxies is None else dict(proxies))
    )
    return opener.open(urllib.request.Request(url, method=method), timeout=_TIMEOUT)


def _http_etag(url: str, proxies: Proxies) -> str | None:
    with _open(url, "HEAD", proxies) as response:
        return response.headers.get("ETag")


@contextmanager
def _appearing_whole(target: Path) -> Iterator[Path]:
    """A temporary file, which becomes `target` unless the block raises."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _cache(cache_dir: PathLike | None) -> Path:
    if cache_dir is None:
        root = os.environ.get("OF_CACHE_ROOT")  # the original LiBai's setting
        cache_dir = Path(root, "libai") if root else cache_folder() / "downloads"
    return Path(cache_dir).expanduser()


def _under_own_name(url: str, cache_dir: PathLike | None) -> Path:
    # The shared cache has a folder for each address, since two addresses may end in the same name.
    folder = _cache(cache_dir) / (url_to_filename(url)[:16] if cache_dir is None else "")
    return folder / (PurePosixPath(urlsplit(url).path).name or "index")


def _is_s3(name: str) -> bool:
    return name.lower().startswith("s3://")


def _is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://")) or _is_s3(name)
