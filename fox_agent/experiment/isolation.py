"""The process-wide settings under which agents train and act, put back afterwards."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pytorch_lightning  # noqa: F401  Importing it sets its loggers' levels, so it comes first.
import torch

from fox_envs import LeakWarning

_LOGGERS = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")


@contextmanager
def isolated(threads: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        stack.enter_context(warnings.catch_warnings())
        # Advice on the Trainer's arguments, which are not the user's to change.
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
        # Each env warns again of a leak that was reported when the features were fitted.
        warnings.simplefilter("ignore", LeakWarning)
        yield
