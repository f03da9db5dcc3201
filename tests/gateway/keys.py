"""Certificates and NKeys, made afresh for each test."""

import os
import ssl

import nkeys
import trustme


class Authority:
    """Writes ca.pem, server.pem and server.key into `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self._ca = trustme.CA()
        self._ca.cert_pem.write_to_path(directory / "ca.pem")
        self.issue("server", "127.0.0.1")

    def issue(self, stem, name):
        certificate = self._ca.issue_cert(name)
        certificate.cert_chain_pems[0].write_to_path(self.directory / f"{stem}.pem")
        certificate.private_key_pem.write_to_path(self.directory / f"{stem}.key")

    def client(self, name=None, issuer=None):
        """A context that trusts this authority, with a certificate for `name` if given."""
        context = ssl.create_default_context()
        self._ca.configure_trust(context)
        if name:
            (issuer or self)._ca.issue_cert(name).configure_cert(context)
        return context


def new_nkey():
    """A user's seed and public key."""
    seed = nkeys.encode_seed(os.urandom(32), nkeys.PREFIX_BYTE_USER)
    return seed.decode(), nkeys.from_seed(bytearray(seed)).public_key.decode()
