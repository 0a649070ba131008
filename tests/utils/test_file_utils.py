import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from libai.errors import DataError
from libai.utils import file_utils
from libai.utils.download import download
from libai.utils.file_utils import cached_path, get_data_from_cache


class Echo(BaseHTTPRequestHandler):
    """A file holds its own path."""

    def do_HEAD(self):
        self.send_response(404 if "absent" in self.path or self.server.etags[-1] is None else 200)
        self.send_header("Content-Length", str(len(self.path) + 5 * ("short" in self.path)))
        self.send_header("ETag", self.server.etags[-1])
        self.end_headers()

    def do_GET(self):
        self.server.asked.append(self.path)
        self.do_HEAD()
        self.wfile.write(self.path.encode())


@pytest.fixture
def etags():
    """The last is the version of every file on the site. None takes the files away."""
    return ["first"]


@pytest.fixture
def site(monkeypatch, etags):
    monkeypatch.delenv("OF_CACHE_ROOT", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        server.asked, server.etags = [], etags
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", server.asked
        server.shutdown()


def test_a_file_is_fetched_once_and_again_if_it_is_damaged(site, tmp_path):
    url, asked = site
    md5 = hashlib.md5(b"/a/vocab.txt").hexdigest()
    for _ in range(2):
        assert get_data_from_cache(f"{url}/a/vocab.txt", tmp_path, md5) == str(tmp_path / "vocab.txt")
    assert len(asked) == 1
    (tmp_path / "vocab.txt").write_text("damaged")
    assert Path(get_data_from_cache(f"{url}/a/vocab.txt", tmp_path, md5)).read_text() == "/a/vocab.txt"


def test_equal_names_stay_apart_in_the_default_cache(site, tmp_path, monkeypatch):
    monkeypatch.setenv("LIBAI_CACHE", str(tmp_path))
    paths = [Path(cached_path(f"{site[0]}/{folder}/vocab.txt")) for folder in "ab"]
    assert [path.read_text() for path in paths] == ["/a/vocab.txt", "/b/vocab.txt"]
    assert tmp_path in paths[0].parents and cached_path(paths[0]) == str(paths[0])
    with pytest.raises(DataError, match="no file"):
        cached_path(tmp_path / "absent")


@pytest.mark.parametrize(
    "name, md5, cause", [("absent", None, "404"), ("short", None, "5 bytes"), ("other", "0" * 32, "MD5")]
)
def test_a_failed_download_leaves_nothing(site, tmp_path, name, md5, cause):
    with pytest.raises(DataError, match=cause) as error:
        get_data_from_cache(f"{site[0]}/{name}?token=SECRET", tmp_path, md5)
    assert "SECRET" not in str(error.value) and not list(tmp_path.iterdir())


def test_the_originals_order_of_arguments_works_beside_ours(site, tmp_path):
    url, asked, md5 = f"{site[0]}/a", site[1], hashlib.md5(b"/a").hexdigest()
    get_data_from_cache(url, tmp_path, False, md5)
    for args, kwargs, fetches in [
        ((md5,), {}, 0),
        ((None,), {}, 0),
        ((False,), dict(md5=md5), 0),
        ((True,), {}, 1),
        ((True, md5), {}, 1),
        ((md5,), dict(force_download=True), 1),
    ]:
        asked.clear()
        assert get_data_from_cache(url, tmp_path, *args, **kwargs) == str(tmp_path / "a")
        assert len(asked) == fetches, (args, kwargs)
    with pytest.raises(DataError, match="MD5"):
        get_data_from_cache(url, tmp_path, False, "0" * 32)


def test_cached_path_takes_the_originals_arguments(site, tmp_path, monkeypatch):
    url, asked = site
    for force in False, False, True:
        paths = [Path(cached_path(f"{url}/{folder}/vocab.txt", tmp_path, force)) for folder in "ab"]
        assert [path.read_text() for path in paths] == ["/a/vocab.txt", "/b/vocab.txt"]
    assert len(asked) == 4 and paths[0] == tmp_path / "vocab.txt"
    for absent in tmp_path / "absent", f"{url}/absent":
        with pytest.raises(OSError, match="absent"):
            cached_path(absent, tmp_path)

    # The site is its own proxy, and a proxy is asked for the whole address.
    monkeypatch.setenv("OF_CACHE_ROOT", str(tmp_path))
    monkeypatch.setenv("no_proxy", "")
    path = Path(cached_path(f"{url}/c", proxies={"http": url}))
    assert path.read_text() == f"{url}/c" and tmp_path / "libai" in path.parents


def test_get_from_cache_follows_the_etag_and_works_offline(site, etags, tmp_path):
    url, asked = f"{site[0]}/a", site[1]
    first = file_utils.get_from_cache(url, tmp_path)
    etags.append(None)
    assert file_utils.get_from_cache(url, tmp_path) == first
    etags.append("second")
    second, again = (Path(file_utils.get_from_cache(url, tmp_path)) for _ in range(2))
    assert second == again != Path(first) and len(asked) == 2 and second.read_text() == "/a"
    assert second.name == file_utils.url_to_filename(url, "second")
    assert file_utils.filename_to_url(second.name, tmp_path) == (url, "second")


def test_download_keeps_a_file_that_is_there(site, tmp_path):
    assert Path(download(f"{site[0]}/a/b.txt?x=1", tmp_path / "new")).read_text() == "/a/b.txt?x=1"
    assert download(f"{site[0]}/c", tmp_path / "new", filename="b.txt") == str(tmp_path / "new/b.txt")
    assert len(site[1]) == 1


def test_an_s3_address(site, tmp_path, monkeypatch):
    pytest.importorskip("s3fs", reason="needs the s3 extra")
    for name in "AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "AWS_SESSION_TOKEN":
        monkeypatch.delenv(name, raising=False)
    settings = dict(
        ENDPOINT_URL=site[0], ACCESS_KEY_ID="made-up", SECRET_ACCESS_KEY="made-up", DEFAULT_REGION="us-east-1",
        EC2_METADATA_DISABLED="true", CONFIG_FILE=tmp_path / "none", SHARED_CREDENTIALS_FILE=tmp_path / "none",
    )  # fmt: skip
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", str(value))
    assert file_utils.split_s3_path("s3://bucket/a/b") == ("bucket", "a/b")
    assert file_utils.s3_etag("s3://bucket/a/b") == "first"
    assert Path(cached_path("s3://bucket/a/b", tmp_path)).read_text() == "/bucket/a/b"
    with pytest.raises(OSError, match="s3://absent/b: there is no such object"):
        file_utils.s3_etag("s3://absent/b")
