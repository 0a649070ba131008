"""pipeline.py MODE WEIGHTS OUT [TENSOR_SIZE PIPELINE_SIZE]: continue one prompt, greedily and by beams."""

import json
import sys
from pathlib import Path

import oneflow as flow

from libai.inference.basic import BasePipeline
from libai.utils import distributed as dist
from tests.projects.original_style.writer.modeling import WriterLoaderHuggerFace, WriterLoaderLiBai


class WritingPipeline(BasePipeline):
    def load_pretrain_weight(self, libai_cfg_model, model_path, mode="huggingface"):
        loader = WriterLoaderHuggerFace if mode == "huggingface" else WriterLoaderLiBai
        return loader(libai_cfg_model, libai_cfg_model.cfg, model_path).load()

    def _parse_parameters(self, **pipeline_parameters):
        return {}, pipeline_parameters, {}

    def preprocess(self, inputs):
        return {"ids": dist.convert_to_distributed_default_setting(flow.tensor([inputs], dtype=flow.long))}

    def forward(self, inputs, **kwargs):
        return {"ids": self.model.generate(inputs["ids"], **kwargs)}

    def postprocess(self, outputs):
        return outputs["ids"][0].tolist()


if __name__ == "__main__":
    mode, weights, out, *sizes = sys.argv[1:]
    tensor, stages = map(int, sizes or (1, 1))
    pipeline = WritingPipeline(
        str(Path(__file__).with_name("config.py")),
        data_parallel=1,
        tensor_parallel=tensor,
        pipeline_parallel=stages,
        pipeline_num_layers=2,
        model_path=weights,
        mode=mode,
        max_length=8,
    )
    results = [pipeline([5, 9, 14]), pipeline([5, 9, 14], num_beams=3, repetition_penalty=2.0)]
    if dist.is_main_process():
        Path(out).write_text(json.dumps(results))
