import logging
import re

from libai.utils.logger import log_every_n, log_every_n_seconds, log_first_n, setup_logger


def test_a_second_setup_moves_to_the_new_folder(tmp_path, capsys):
    for folder in ("a", "输出"):
        setup_logger(tmp_path / folder, name="moving", abbrev_name="mv")
        logging.getLogger("moving.part").info("in %s", folder)
    date = r"\d\d/\d\d \d\d:\d\d:\d\d"
    assert re.fullmatch(rf"\[{date} mv.part\]: in a\n\[{date} mv.part\]: in 输出\n", capsys.readouterr().out)
    for folder in ("a", "输出"):
        text = (tmp_path / folder / "log.txt").read_text(encoding="utf-8")
        assert re.fullmatch(rf"\[{date}\] moving.part INFO: in {folder}\n", text)


def test_other_ranks_write_only_their_file(tmp_path, capsys):
    setup_logger(None, 2, name="quiet").warning("unheard")
    setup_logger(tmp_path, 2, name="quiet").warning("filed")
    assert capsys.readouterr() == ("", "")
    assert "WARNING: filed" in (tmp_path / "log.txt.rank2").read_text()


def test_limited_logging(capsys):
    setup_logger(name="limited")
    for i in range(7):
        log_first_n(logging.INFO, f"first{i}", 2, name="limited")
        log_first_n(logging.INFO, f"text{i % 2}", name="limited", key="message")
        log_every_n(logging.INFO, f"every{i}", 3, name="limited")
        log_every_n_seconds(logging.INFO, f"hourly{i}", 3600, name="limited")
    said = [line.split()[-1] for line in capsys.readouterr().out.splitlines()]
    assert said == ["first0", "text0", "every0", "hourly0", "first1", "text1", "every3", "every6"]
