"""What `--listen` and `--advertise` accept, and what clients are then told."""

import pytest
from click import ClickException

from jetray.cli.deploy import addresses


@pytest.mark.parametrize(
    ("listen", "advertise", "second_node", "beyond_loopback"),
    [
        ("localhost", None, "127.0.0.1:4223", False),
        ("[::1]", None, "[::1]:4223", False),
        ("::ffff:127.0.0.1", None, "127.0.0.1:4223", False),
        ("10.0.0.1", None, "10.0.0.1:4223", True),
        ("0.0.0.0", "broker.example.com", "broker.example.com:4223", True),
        ("0.0.0.0", "my_service:14222", "my_service:14223", True),
        ("0::0", "2001:db8::1:4222", "[2001:db8::1:4222]:4223", True),
        ("::", "[2001:DB8::1]:5000", "[2001:db8::1]:5001", True),
    ],
)
def test_clients_are_told_an_address_for_each_node(listen, advertise, second_node, beyond_loopback):
    where = addresses.choose(listen, advertise)
    assert (where.advertised(1, 4223), where.beyond_loopback) == (second_node, beyond_loopback)


@pytest.mark.parametrize("listen", ["", "broker", "0.0.0.0:4222", "0", "224.0.0.1", "fe80::1%lo"])
def test_listening_needs_an_ip_address(listen):
    with pytest.raises(ClickException, match="--listen needs an IP address"):
        addresses.choose(listen, None)


@pytest.mark.parametrize(
    "advertise",
    ["nats://h", "h:", "h:0", "h:65536", ":4222", "a b", "a,b", "10.0.0.256", "0.0.0.0", "[::]:1"],
)
def test_an_address_that_no_client_could_use_is_not_advertised(advertise):
    with pytest.raises(ClickException, match="--advertise"):
        addresses.choose("0.0.0.0", advertise)
