"""Reading libai's log in a test; pytest's caplog misses it once `setup_logger` has stopped propagation."""

import logging
from contextlib import contextmanager


@contextmanager
def logged(level=logging.INFO):
    """Yields a list that collects the messages of at least `level`."""
    messages = []
    handler = logging.Handler(level)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("libai")
    earlier = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier)
