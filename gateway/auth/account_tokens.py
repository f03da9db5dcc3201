"""Short-lived tokens that log in to any account, for whoever can read the cluster's directory.

They are signed with the secret of the cluster's links, whose holder can already read every stream.
`jetray backup` uses them to save and restore all accounts.
"""

import hmac

from msgspec import Struct

VALID_S = 600  # on either side of when a token was made, since clocks differ

_PREFIX = "jetray-account:"


class SigningKey(Struct, frozen=True):
    """Makes and verifies account tokens, with a key derived from the cluster's link secret."""

    link_secret: str = ""  # without one, no token is valid

    def __repr__(self) -> str:
        return "SigningKey(...)"

    def make_token(self, account: str, now_s: float) -> str:
        return self._signed(f"{_PREFIX}{account}:{int(now_s)}")

    def account_of(self, token: str, now_s: float) -> str | None:
        """Return the account that a token logs in to, or None if it is forged or has expired."""
        claim = token.rpartition(":")[0]
        if not self.link_secret or not is_account_token(claim):
            return None
        if not hmac.compare_digest(token.encode(), self._signed(claim).encode()):
            return None
        account, _, made_s = claim.removeprefix(_PREFIX).rpartition(":")
        return account if abs(now_s - int(made_s)) <= VALID_S else None

    def _signed(self, claim: str) -> str:
        # A key of its own, so that nothing signed here means anything to a link.
        key = hmac.digest(self.link_secret.encode(), _PREFIX.encode(), "sha256")
        return f"{claim}:{hmac.digest(key, claim.encode(), 'sha256').hex()}"


def is_account_token(token: str) -> bool:
    return token.startswith(_PREFIX)
