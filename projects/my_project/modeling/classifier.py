"""The model. Any `nn.Module` will do that takes the data set's fields as keywords and returns a dict:
a loss in training, and `prediction_scores` in evaluation."""

import logging

from omegaconf import OmegaConf

from libai.hub import load_pretrained
from libai.models import BertForClassification

logger = logging.getLogger("libai.project")


def build_classifier(name_or_folder, label_names, cfg):
    """Published BERT, DistilBERT or RoBERTa weights, or else a new BERT of the sizes in `cfg`.

    A published head stays if it has the right number of classes, and the trainer then matches them with the data's
    by name. No `label_names` means regression.
    """
    num_labels = 1 if label_names is None else len(label_names)
    logger.info("The classes: %s", "none (regression)" if label_names is None else list(label_names))
    if not name_or_folder:
        return BertForClassification(OmegaConf.create({**cfg, "num_labels": num_labels}))
    logger.info("The model is %s, so model.cfg is not used.", name_or_folder)
    return load_pretrained(name_or_folder, num_labels=num_labels)
