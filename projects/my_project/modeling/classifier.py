"""The model. Any `nn.Module` will do that takes the data set's fields as keywords and returns a dict:
a loss in training, and `prediction_scores` in evaluation."""

import logging

from omegaconf import OmegaConf

from libai.errors import ConfigError
from libai.hub import load_pretrained
from libai.models import BertForClassification

logger = logging.getLogger("libai.project")


def build_classifier(name_or_folder, label_names, cfg):
    """Published BERT, DistilBERT or RoBERTa weights, or else a new BERT of the sizes in `cfg`.

    A published head stays if it has the right number of classes. No `label_names` means regression.
    """
    num_labels = 1 if label_names is None else len(label_names)
    logger.info("The classes, from 0: %s", "none (regression)" if label_names is None else list(label_names))
    if not name_or_folder:
        return BertForClassification(OmegaConf.create({**cfg, "num_labels": num_labels}))
    logger.info("The model is %s, so model.cfg is not used.", name_or_folder)
    model = load_pretrained(name_or_folder, num_labels=num_labels)
    ours, theirs = ([name.casefold() for name in names or ()] for names in (label_names, model.label_names))
    if ours != theirs and sorted(ours) == sorted(theirs):
        raise ConfigError(
            f"The head of {name_or_folder} has the same classes in another order. "
            f"Set task.label_names=[{','.join(theirs)}]."
        )
    return model
