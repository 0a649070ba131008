"""Errors whose message is the whole story. The launcher prints them without a traceback."""


class LibaiError(Exception):
    """Something the user can mend; the message names the cause and the remedy."""


class ConfigError(LibaiError, ValueError):
    """A config, override or layout that cannot be honoured."""


class DataError(LibaiError, ValueError):
    """A data set, data file or batch that cannot be used."""


class UnavailableFileError(DataError, OSError):
    """A file that is not there, or cannot be downloaded. The original LiBai raises OSError for it."""


class ModelError(LibaiError, ValueError):
    """A model that breaks the trainer's contract, or does not fit the layout."""


class CheckpointError(LibaiError, RuntimeError):
    """A checkpoint that cannot be written, or cannot be read whole."""


class HubError(LibaiError, ValueError):
    """A pretrained model or tokenizer that cannot be fetched, read or written."""


class HubUnreachableError(HubError):
    """The hub does not answer, and the cache lacks the file."""


class WeightsMisfitError(HubError, RuntimeError):
    """Published weights that do not fit the model. The original LiBai's loaders raise RuntimeError for them."""


class TrainingError(LibaiError, RuntimeError):
    """A run that must not go on, such as one whose loss is no longer finite."""


class Untraceable(BaseException):
    """Why a static graph cannot run a model faithfully. It is no `Exception`, so that a model cannot swallow it."""


class Terminated(LibaiError):
    """The run was asked to stop by SIGTERM, and has saved its state."""
