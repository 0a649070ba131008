"""A rank's script: under each layout of argv[2], generate the tokens of argv[1], which one rank gave."""

import json
import sys

from libai.inference import generate_ids
from libai.utils import distributed as dist
from tests.inference.tiny_models import NAMES, PROMPTS, build


def tokens():
    options = dict(temperature=2.0, top_p=0.95, seed=3, stop_ids=[6], start_id=0)
    return {name: generate_ids(build(name), PROMPTS, 5, **options) for name in NAMES}


if __name__ == "__main__":
    for layout in json.loads(sys.argv[2]):
        dist.setup_dist_util(dict(layout, pipeline_num_layers=2))
        assert (found := tokens()) == json.loads(sys.argv[1]), (layout, found)
    dist.synchronize()
