from pathlib import Path

from tests.ranks import run_ranks

HERE = Path(__file__).parent


def test_every_layout_loads_what_any_other_saved_in_any_form(tmp_path):
    assert "all layouts agree" in run_ranks(4, HERE / "on_layouts.py", tmp_path).stdout


def test_one_ranks_fault_is_every_ranks_error(tmp_path):
    assert "both ranks agree" in run_ranks(2, HERE / "on_failures.py", tmp_path).stdout
