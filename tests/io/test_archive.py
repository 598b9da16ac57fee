import io

import torch
from torch.utils import serialization

from fox_agent.io.archive import is_damaged


def saved():
    file = io.BytesIO()
    torch.save({"weights": torch.arange(1.0, 9.0), "step": 7}, file)
    return file.getvalue()


def test_no_changed_byte_passes_both_the_check_and_torch_with_another_answer():
    whole, refused = saved(), 0
    for position in range(len(whole)):
        for bits in (0x01, 0x10):
            file = io.BytesIO(whole)
            file.getbuffer()[position] ^= bits
            if is_damaged(file):
                refused += 1
                continue
            try:
                state = torch.load(file, weights_only=True)
            except Exception:
                continue
            assert (state["weights"].tolist(), state["step"]) == ([*range(1, 9)], 7)
    assert refused > 500


def test_a_sound_file_passes_even_without_checksums_and_keeps_its_position():
    with_checksums = saved()
    with serialization.config.patch("save.compute_crc32", False):
        without = saved()
    assert without != with_checksums
    for file in map(io.BytesIO, (with_checksums, without)):
        assert not is_damaged(file)
        assert file.tell() == 0
