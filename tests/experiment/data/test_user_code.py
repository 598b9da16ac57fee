"""A stored functions.pkl still opens after the classes that it names have moved."""

import json
import sys
from pathlib import Path

import pytest

from fox_agent.errors import InvalidInputError
from fox_agent.experiment.data import user_code
from fox_agent.experiment.data.pruning import Withheld, WithheldError
from fox_envs import Features


def unpacked(pickled):
    header = {"format": 1, "python": "{}.{}".format(*sys.version_info)}
    packed = f"{json.dumps(header)}\n{pickled}".encode()
    return user_code.unpack(packed, Path("functions.pkl"), trusted=True)


def test_a_placeholder_that_was_stored_under_its_old_module_still_refuses_use():
    placeholder = unpacked("cfox_agent.experiment.withheld\nWithheld\n(Vkey\ntR.")
    assert type(placeholder) is Withheld
    with pytest.raises(WithheldError, match="key"):
        len(placeholder)


@pytest.mark.parametrize("module", ["fox_envs._gone.features", "fox_envs._errors"])
def test_a_public_name_is_found_after_it_has_left_its_private_module(module):
    assert unpacked(f"c{module}\nFeatures\n.") is Features


@pytest.mark.parametrize("name", ["fox_envs._gone\nNothing", "json.gone\nloads"])
def test_any_other_missing_name_is_refused(name):
    with pytest.raises(InvalidInputError, match="cannot be loaded"):
        unpacked(f"c{name}\n.")
