import pytest

from libai.cli import COMMANDS, main


@pytest.mark.parametrize("words", [[], *([name] for name in COMMANDS)])
def test_every_command_has_help(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*words, "--help"])
    assert capsys.readouterr().out.startswith(" ".join(["usage: libai", *words]))


def test_an_unknown_command_lists_the_real_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["trian"])
    assert "'train'" in capsys.readouterr().err


def test_train_refuses_a_forgotten_rank_count(capsys):
    assert main(["train", "config.py", "train.train_iter=3"]) == 1
    assert "N is the number of ranks" in capsys.readouterr().err
