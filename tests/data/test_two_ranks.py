from pathlib import Path

from tests.ranks import run_ranks


def test_two_ranks_read_the_batches_of_one():
    here = Path(__file__).parent
    output = run_ranks(2, here / "two_rank_loading.py", cwd=here.parents[1]).stdout
    assert "rank 0 agrees" in output and "rank 1 agrees" in output
