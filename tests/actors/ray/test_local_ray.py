import os
import socket

import pytest

from jetray.actors.data_dir import identity
from jetray.actors.ray import local_ray
from jetray.files import lock_across_hosts


def test_an_access_file_is_trusted_only_while_its_directory_is_locked(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        access = local_ray.RayAccess(identity.FORMAT, f"127.0.0.1:{listener.getsockname()[1]}", "t")
        identity.write_json(tmp_path / local_ray.ACCESS_FILE, access)
        os.close(lock_across_hosts(tmp_path))
        assert local_ray.prepare_to_join(tmp_path) is None and not local_ray.is_serving(tmp_path)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        with open(lock_across_hosts(tmp_path)):
            assert local_ray.is_serving(tmp_path)
