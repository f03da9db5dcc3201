"""Authentication and authorization: who may connect, and which subjects each user may use.

Start with `config.py`. `authenticator.py` turns credentials into an identity, and `authorizer.py`
enforces that identity's permissions.
"""
