"""Three Lightning callbacks, and the small modules that they find and drive.

| Callback        | Drives         |
|-----------------|----------------|
| `AtomWarmStart` | `Support`      |
| `RobustPopArt`  | `Normalizer`   |
| `Curriculum`    | `LossWeighter` |
"""

import importlib
from typing import TYPE_CHECKING, Any

from fox_callbacks.normalizer import Normalizer
from fox_callbacks.support import Support
from fox_callbacks.weighter import LossWeighter

if TYPE_CHECKING:
    from fox_callbacks.atom_warm_start import AtomWarmStart
    from fox_callbacks.curriculum import Curriculum
    from fox_callbacks.robust_popart import RobustPopArt

__all__ = ["AtomWarmStart", "Curriculum", "LossWeighter", "Normalizer", "RobustPopArt", "Support"]

# Imported on first use, so that a model which holds the modules loads without Lightning.
_LAZY = {
    "AtomWarmStart": "fox_callbacks.atom_warm_start",
    "Curriculum": "fox_callbacks.curriculum",
    "RobustPopArt": "fox_callbacks.robust_popart",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
