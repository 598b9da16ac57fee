import pickle
import shutil
import sys

import numpy as np
import psutil
import pytest
import torch

from fox_agent.replay import PrioritizedReplay, TransitionReplay, memory
from tests.replay.contract import OFF, drawn, filled
from tests.replay.streams import stacked_steps
from tests.replay.test_frames import add
from tests.replay.test_guard import in_a_fork
from tests.replay.transition_contract import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")


def test_rows_in_a_file_answer_as_those_in_memory_and_leave_nothing_behind(tmp_path):
    folder = tmp_path / "new" / "rows"
    plain, mapped = (filled(None, 130, capacity=100, directory=d, **OFF) for d in (None, folder))
    assert drawn(mapped, 16) == drawn(plain, 16)
    mapped.save(tmp_path / "replay.pt")
    copies = [PrioritizedReplay.load(tmp_path / "replay.pt", directory=d) for d in (None, folder)]
    copies.append(pickle.loads(pickle.dumps(mapped)))
    assert [drawn(copy, 16) for copy in copies] == [drawn(plain, 16)] * 3
    assert [copy._storage._file is None for copy in copies] == [True, False, False]
    assert not list(folder.iterdir())


def test_so_do_frames(tmp_path):
    pair = [TransitionReplay(50, num_envs=3, seed=0, directory=d, **OFF) for d in (None, tmp_path)]
    for step in stacked_steps(60, padding="none"):
        for replay in pair:
            add(replay, *step)
    pair[1].save(tmp_path / "replay.pt")
    pair.append(TransitionReplay.load(tmp_path / "replay.pt", directory=tmp_path))
    expected = pair[0].sample_sequences(20, 3)
    for replay in pair[1:]:
        assert_same(replay.sample_sequences(20, 3), expected)
        assert replay._storage.frames["<array>"]._file is not None


@ON_LINUX
def test_a_buffer_of_twice_the_memory_allowed_fills_samples_saves_and_loads(tmp_path, monkeypatch):
    """The cap is on what the process may take beyond what it has, which pytest has made large."""
    room, width = 2**25, 2**14
    capacity = 2 * room // width

    def check(replay):
        batch = replay.sample(16)
        assert torch.equal(batch.data["x"], batch.indices[:, None].expand(-1, width // 8))

    def work():
        torch.set_num_threads(1)
        process = psutil.Process()
        start = process.memory_info()
        process.rlimit(psutil.RLIMIT_DATA, (start.data + room,) * 2)
        with pytest.raises(MemoryError, match="available on cpu"):
            PrioritizedReplay(capacity).add(x=np.zeros((1, width), np.uint8))
        replay, resident = PrioritizedReplay(capacity, directory=tmp_path, **OFF), []
        for first in range(0, capacity + 512, 64):
            replay.add(x=np.arange(first, first + 64)[:, None].repeat(width // 8, 1))
            check(replay)
            resident.append(process.memory_info().rss)
        replay.save(tmp_path / "replay.pt")
        check(PrioritizedReplay.load(tmp_path / "replay.pt", directory=tmp_path))
        return max(resident) - resident[0]

    monkeypatch.setattr(memory, "_MAX_RESIDENT", room // 8)
    drawn(filled(None, 9, **OFF), 2)  # loads the kernels
    assert in_a_fork(work) < room / 2


@ON_LINUX
def test_a_forked_child_cannot_write_over_its_parents_rows(tmp_path):
    def write():
        for call in (lambda: replay.add(x=[99]), lambda: replay.load_state_dict(other)):
            with pytest.raises(ValueError, match="parent's file"):
                call()

    replay, other = filled(None, 4, directory=tmp_path, **OFF), filled(None, 9, capacity=4)
    other = other.state_dict()
    in_a_fork(write)
    assert sorted(drawn(replay, 4)) == [0, 1, 2, 3]


@ON_LINUX
def test_nor_read_rows_that_its_parent_may_have_replaced(tmp_path):
    def read():
        for call in (lambda: replay.get([0]), replay.state_dict, lambda: replay.save(path)):
            with pytest.raises(ValueError, match="parent's file"):
                call()

    replay, path = filled(None, 4, directory=tmp_path, **OFF), tmp_path / "replay.pt"
    in_a_fork(read)
    assert not path.exists()


def test_a_place_that_cannot_take_the_rows_is_refused_at_once(tmp_path):
    (tmp_path / "file").write_text("mine")
    for directory in (tmp_path / "file", True):
        with pytest.raises(ValueError, match="directory must be a folder"):
            PrioritizedReplay(9, directory=directory)
    with pytest.raises(ValueError, match="cannot be read on cuda"):
        memory.check_directory(tmp_path, torch.device("cuda"))
    replay = PrioritizedReplay(shutil.disk_usage(tmp_path).total // 2**26 + 1, directory=tmp_path)
    with pytest.raises(OSError, match="is free there"):
        replay.add(x=np.zeros((1, 2**26), np.uint8))
    assert len(replay) == 0
