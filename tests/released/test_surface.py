"""A program written against a release keeps working. The JSON files are never regenerated."""

import itertools
import json
from pathlib import Path

import pytest

from tests.released.surface import describe

# Arguments that CHANGELOG.md withdraws.
WITHDRAWN = {"robust_observations=", "atom_source=", "adaptive_repeat="}
WITHDRAWN |= {"--robust-observations", "--atom-source", "--adaptive-repeat"}


def still_accepts(then, now):
    """Whether every call that fitted the first signature fits the second."""
    then, now = [word for word in then.split() if word not in WITHDRAWN], now.split()
    positional = [
        list(itertools.takewhile(lambda word: word[0] != "*", each)) for each in (then, now)
    ]
    names_then, names_now = ([word.rstrip("=") for word in each] for each in positional)
    return (
        names_now[: len(names_then)] == names_then
        and all(word in now or word + "=" in now or word == "*" for word in then)
        and all(word in then or word[-1] == "=" or word[0] == "*" for word in now)
    )


@pytest.mark.parametrize("now", ["b a c=", "a b c", "a b", "a b c= d", "a * b c=", "a b d="])
def test_the_check_sees_a_break(now):
    assert still_accepts("a b c=", "a b= c= d= * e=")
    assert not still_accepts("a b c=", now)


@pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("*.json")), ids=lambda p: p.stem
)
def test_every_released_name_argument_and_flag_is_still_there(release):
    released, today = json.loads(release.read_text()), describe()
    assert not released.keys() - today.keys()
    for name, then in released.items():
        if " " in name:  # flags and env ids
            assert not set(then.split()) - WITHDRAWN - set(today[name].split()), name
        elif then:  # empty for what is not a function of ours
            assert still_accepts(then, today[name]), name
