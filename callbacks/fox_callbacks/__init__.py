"""Three Lightning callbacks, and the small modules that they find and drive.

| Callback        | Drives         |
|-----------------|----------------|
| `AtomWarmStart` | `Support`      |
| `RobustPopArt`  | `Normalizer`   |
| `Curriculum`    | `LossWeighter` |
"""

from fox_callbacks.atom_warm_start import AtomWarmStart
from fox_callbacks.curriculum import Curriculum
from fox_callbacks.normalizer import Normalizer
from fox_callbacks.robust_popart import RobustPopArt
from fox_callbacks.support import Support
from fox_callbacks.weighter import LossWeighter

__all__ = ["AtomWarmStart", "Curriculum", "LossWeighter", "Normalizer", "RobustPopArt", "Support"]
