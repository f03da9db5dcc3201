import time

import pytest

from jetray.gateway.auth.account_tokens import VALID_S, SigningKey
from tests.e2e.cluster.test_security import PATIENT, TENANTS, admitted, running


def test_a_token_is_good_for_one_account_and_a_while():
    key = SigningKey("secret")
    token = key.make_token("ORDERS", 5000)
    assert key.account_of(token, 5000 + VALID_S) == "ORDERS"
    assert key.account_of(token, 5001 + VALID_S) is None
    assert key.account_of(token.replace("ORDERS", "BILLS"), 5000) is None
    assert key.account_of(token.replace(":5000:", ":6000:"), 6000) is None
    assert SigningKey("another").account_of(token, 5000) is None
    assert SigningKey().account_of(SigningKey().make_token("ORDERS", 5000), 5000) is None
    assert "secret" not in repr(key) + token


@pytest.mark.parametrize("accounts", [TENANTS, ""], ids=["with_users", "open"])
async def test_a_token_never_lets_its_client_into_another_account_than_it_names(tmp_path, accounts):
    async with running(tmp_path, accounts + PATIENT) as (cluster, server):
        key = SigningKey(cluster.machines[0].spec.credentials.secret)
        assert await admitted(server, key.make_token("A", time.time())) is bool(accounts)
        assert await admitted(server, SigningKey("guess").make_token("A", time.time())) is False
