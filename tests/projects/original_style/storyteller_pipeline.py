"""A pipeline in the original LiBai's manner: bash tools/infer.sh FILE N MODEL_PATH TENSOR PIPELINE PROMPT"""

import sys
from pathlib import Path

import oneflow as flow

from libai.inference.basic import BasePipeline
from libai.models.utils.model_loader import GPT2LoaderHuggerFace
from libai.utils import distributed as dist

CONFIG = str(Path(__file__).with_name("storyteller_config.py"))


class NumbersPipeline(BasePipeline):
    """Continues a text that is written as token ids between spaces."""

    def load_pretrain_weight(self, libai_cfg_model, model_path, mode="huggingface"):
        if mode == "huggingface":
            return GPT2LoaderHuggerFace(libai_cfg_model, libai_cfg_model.cfg, model_path).load()
        return super().load_pretrain_weight(libai_cfg_model, model_path, mode=mode)

    def _parse_parameters(self, **pipeline_parameters):
        after = {key: pipeline_parameters.pop(key) for key in ["separator"] if key in pipeline_parameters}
        return {}, pipeline_parameters, after

    def preprocess(self, inputs, **kwargs):
        ids = flow.tensor(
            [[int(word) for word in inputs.split()]],
            placement=dist.get_layer_placement(0, self.device),
            sbp=dist.get_nd_sbp([flow.sbp.broadcast, flow.sbp.broadcast]),
        )
        return {"input_ids": ids}

    def forward(self, inputs, **kwargs):
        return {"return_ids": self.model.generate(inputs["input_ids"], **kwargs)}

    def postprocess(self, model_output_dict, separator=" "):
        return [
            {"generated_text": separator.join(map(str, row))}
            for row in model_output_dict["return_ids"].tolist()
        ]


if __name__ == "__main__":
    model_path, tensor, stages, prompt = sys.argv[1:]
    pipeline = NumbersPipeline(
        CONFIG, 1, int(tensor), int(stages), pipeline_num_layers=2, model_path=model_path, mode="huggingface"
    )
    print(f"rank {dist.get_rank()}: {pipeline(prompt, num_beams=3)}", flush=True)
