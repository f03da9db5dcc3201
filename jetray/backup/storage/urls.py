"""Turns an object store's URL into a `Location`, and imports obstore only then."""

import re
from collections.abc import Callable

from jetray import extras
from jetray.backup.storage.location import Location, StoreFailed

_SCHEMES = ("s3", "gs", "az")
_URL = re.compile(r"(\w+)://(\w[\w.-]*)(?:/(.*))?", re.ASCII | re.DOTALL)
_QUERY = re.compile(r"\?.*=")


def parse_url(url: str, warn: Callable[[str], None]) -> Location:
    """Return the location of a URL, whose path is taken literally, as `aws s3` takes it.

    `warn` is told of each wait for a lock. No error repeats the URL, since it may hold a password.
    """
    scheme = url.partition(":")[0]
    if scheme not in _SCHEMES:
        kind = "a path for scp" if "@" in scheme else f"a URL with the scheme {scheme!r}"
        raise StoreFailed(
            f"backups cannot be kept at {kind}. Give a local directory, or a URL that begins with"
            " s3://, gs:// or az://"
        )
    if (match := _URL.fullmatch(url)) is None or _QUERY.search(url):
        raise StoreFailed(
            f"a URL must have the form {scheme}://BUCKET/PATH, with no login and no query."
            " Credentials come from the environment"
        )
    extras.require("object-store", f"a backup at {scheme}://", "obstore")
    from jetray.backup.storage.object_store.bucket import Bucket
    from jetray.backup.storage.object_store.object_path import ObjectPath

    path = (match[3] or "").removesuffix("/")
    parts = tuple(path.split("/")) if match[3] else ()
    location = ObjectPath(Bucket(scheme, match[2], warn), parts)
    if not all(map(location.allows, parts)):
        raise StoreFailed(
            f"{scheme}://{match[2]}: a path in a bucket cannot have //, a part that is . or .., a"
            " backslash or a control character"
        )
    return location
