"""A program that prints, as JSON, how to reach the cluster that is deployed on a Ray."""

import sys

from msgspec import json

from jetray.actors.admin_client import ClusterAccess
from jetray.actors.existing_ray import connection
from jetray.actors.existing_ray.connection import DeployError


def _fetch_access(address: str) -> ClusterAccess:
    connection.connect(address, wait_s=0)
    if (supervisor := connection.find_supervisor()) is None:
        raise DeployError("it has no supervisor there; run `jetray deploy` again")
    report = connection.fetch_report(supervisor)
    if report is None or report.access is None:
        raise DeployError(
            "; ".join(["its supervisor is not ready", *(report.problems if report else [])])
        )
    return report.access


if __name__ == "__main__":
    try:
        print(json.encode(_fetch_access(sys.argv[1])).decode())
    except DeployError as error:
        sys.exit(str(error))
