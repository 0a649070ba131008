import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from libai.errors import DataError
from libai.utils.file_utils import cached_path, get_data_from_cache


class Echo(BaseHTTPRequestHandler):
    """A file holds its own path."""

    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(404 if "absent" in self.path else 200)
        self.send_header("Content-Length", str(len(self.path) + 5 * ("short" in self.path)))
        self.end_headers()
        self.wfile.write(self.path.encode())


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        server.asked = []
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
