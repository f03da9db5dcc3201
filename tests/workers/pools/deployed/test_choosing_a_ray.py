import pytest

from jetray.cli.worker import rays
from jetray.workers import WorkerError


@pytest.mark.parametrize("address", [None, "auto"])
def test_no_other_ray_is_chosen_beside_a_stopped_cluster(tmp_path, monkeypatch, address):
    (tmp_path / "data/n1").mkdir(parents=True)
    (tmp_path / "data/n1/node.json").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(WorkerError, match="`jetray up` is not running on data"):
        rays.choose(address, None)
    assert rays.choose("127.0.0.1:1", None).address == "127.0.0.1:1"
