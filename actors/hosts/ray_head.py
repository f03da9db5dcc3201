"""Ray's command line, for a head without a dashboard.

A raylet aborts unless its agents have started within 15 s, and no setting changes that. On a busy
machine they are late if the head's other processes import Ray's whole dashboard beside them. So Ray
is made to start as it does where the dashboard is not installed, and without its server for
`ray://` clients unless the command names a port for that.
"""

import sys

from jetray.actors.hosts.host_agent import RayCommand
from jetray.actors.ray import compat

if __name__ == "__main__":
    client_port = RayCommand(sys.argv).option("--ray-client-server-port")
    compat.run_cli_without_dashboard(client_server=client_port is not None)
