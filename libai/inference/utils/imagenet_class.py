"""`IMAGENET_LABELS`: the names of ImageNet's classes in order, read on first use from a published model's config."""

from libai.hub.files import CONFIG, ModelFiles

NUM_CLASSES = 1000
_SOURCE = "google/vit-base-patch16-224"


def __getattr__(name: str) -> list[str]:
    if name != "IMAGENET_LABELS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    id2label = ModelFiles(_SOURCE).json(CONFIG)["id2label"]
    globals()[name] = labels = [id2label[str(index)] for index in range(NUM_CLASSES)]
    return labels
