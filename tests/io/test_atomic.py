from concurrent.futures import ThreadPoolExecutor

from fox_agent.io.atomic import replacing


def test_of_two_writers_the_last_to_finish_wins(tmp_path):
    path = tmp_path / "file"
    with replacing(path) as slow:
        slow.write(b"sl")
        with replacing(path) as quick:
            quick.write(b"quick")
        assert path.read_bytes() == b"quick"
        slow.write(b"ow")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"slow"]


def test_racing_writers_all_succeed_and_a_reader_sees_only_whole_files(tmp_path):
    def write(letter):
        for _ in range(25):
            with replacing(tmp_path / "file") as file:
                file.write(bytes([letter]) * 10_000)
            seen = (tmp_path / "file").read_bytes()
            assert seen == seen[:1] * 10_000

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, b"abcd"))
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_what_a_killed_writer_left_is_swept(tmp_path):
    (tmp_path / ".file.0badf00d.partial").write_bytes(b"half")
    with replacing(tmp_path / "file") as file:
        file.write(b"whole")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
