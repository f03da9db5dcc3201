"""Ray's command line, for a head without a dashboard.

A raylet aborts unless its agents have started within 15 s, and no setting changes that. On a busy
machine they are late if the head's other processes import Ray's whole dashboard beside them. So Ray
is made to start as it does where the dashboard is not installed, and without its server for
`ray://` clients unless the command names a port for that.
"""

import sys
from contextlib import ExitStack
from unittest import mock

from jetray.actors.hosts.host_agent import RayCommand


def main() -> None:
    absent = ["ray._private.utils.get_dashboard_dependency_error"]
    if RayCommand(sys.argv).option("--ray-client-server-port") is None:
        absent.append("ray.scripts.scripts.get_ray_client_dependency_error")
    from ray.scripts import scripts

    with ExitStack() as patches:
        for check in absent:
            patches.enter_context(mock.patch(check, return_value=ImportError()))
        scripts.cli()


if __name__ == "__main__":
    main()
