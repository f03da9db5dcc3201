import pytest

from jetray.store.disk.memory import MemoryDisk


def test_files_behave_as_on_a_real_disk():
    disk = MemoryDisk([].append)
    disk.write("b", 2, b"cd")
    disk.write("b", 3, b"ef")
    disk.write("a", 0, b"old")
    assert (disk.names(), disk.read("b", 1, 99)) == (["a", "b"], b"\0cef")
    disk.truncate("b", 3)
    disk.rename("b", "a")
    assert (disk.names(), disk.size("a"), disk.read("a", 0, 9)) == (["a"], 3, b"\0\0c")
    disk.remove("a")
    with pytest.raises(FileNotFoundError):
        disk.size("a")


def test_callbacks_run_later_and_a_job_s_fault_is_its_result():
    later, results = [], []
    disk = MemoryDisk(later.append)
    disk.sync([], True, results.append)
    disk.run(lambda: 7, results.append)
    disk.run(lambda: disk.size("missing"), results.append)
    assert not results
    for callback in later:
        callback()
    assert results[:2] == [None, 7] and isinstance(results[2], FileNotFoundError)
