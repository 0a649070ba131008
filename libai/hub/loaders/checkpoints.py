"""The loader of checkpoints, both ours and the original LiBai's."""

import os
from typing import Any

from libai.checkpoint.loading import read_manifest
from libai.checkpoint.manifest import MANIFEST, Manifest
from libai.checkpoint.memory import local_shards
from libai.checkpoint.outcome import on_main
from libai.checkpoint.reader import Reader
from libai.checkpoint.store import Store, open_store
from libai.hub.loaders.base import ModelLoader
from libai.hub.state_dicts import empty_on_rank0
from libai.runtime import flow


class ModelLoaderLiBai(ModelLoader):
    """Loads the weights of a checkpoint. No config is read, so `libai_cfg` must describe the model.

    `pretrained_model_path` is a checkpoint or its `model` subfolder. See `ModelLoader` for the other arguments.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # the signature that the first release promised
        super().__init__(*args, **kwargs)

    def load(self) -> Any:
        return self._build_and_fill(self._load_flow_state_dict(self.pretrained_model_path), "libai")

    def _load_flow_state_dict(self, state_dict_file: str | os.PathLike) -> dict[str, flow.Tensor]:
        """The checkpoint's weights, as global tensors that lie whole on rank 0. Every rank calls this."""
        path = os.fspath(state_dict_file)
        manifest: Manifest = on_main(lambda: read_manifest(_checkpoint_at(path)))
        keys: dict[str, str] = manifest.objects["model"]["weights"]
        entries = {key: manifest.tensors[key] for key in keys.values()}
        tensors = {key: empty_on_rank0(entry.shape, entry.dtype) for key, entry in entries.items()}
        on_main(lambda: Reader(_checkpoint_at(path), manifest, local_shards(tensors.items())).fill())
        return {name: tensors[key] for name, key in keys.items()}


def _checkpoint_at(path: str) -> Store:
    """Scripts for the original add `/model` to a checkpoint's path, and ours have no such subfolder."""
    parent, _, last = path.rstrip("/").rpartition("/")
    store = open_store(path)
    if last == "model" and not store.list() and MANIFEST in (whole := open_store(parent or ".")).list():
        return whole
    return store
