import pytest

from libai import parallel
from libai.runtime import flow, nn


@pytest.mark.skipif(flow.cuda.is_available(), reason="this machine has a GPU")
def test_a_move_to_cuda_stays_on_the_cpu():
    local = flow.ones(2)
    whole = local.to_global(placement=parallel.get_layer_placement(0), sbp=parallel.sbp())
    with pytest.warns(UserWarning, match="There is no GPU"):
        moved = local.cuda(), local.to("cuda:0"), local.to(device="cuda"), whole.cuda(), whole.to("cuda")
        layer = nn.Linear(2, 2).cuda()
    assert all(not x.is_cuda and x.tolist() == [1, 1] for x in moved) and not layer.weight.is_cuda
