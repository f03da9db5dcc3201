"""Turns obstore's errors into one line with the URL and the cause.

obstore's own text spans many lines, and has the request's URL and the store's answer, which may
hold a signature or a session token. So only known parts of it are shown.
"""

import errno
import os
import re
from http import HTTPStatus

from jetray.backup.storage.location import StoreDenied, StoreFailed

_REQUEST = re.compile(r"Error performing [A-Z]+ (?:REDACTED|(https?://)(?:\S*@)?([^/\s]+)(\S*))")
_STATUS = re.compile(r"non-2xx status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,64})</Code>")
_SYSTEM_ERROR = re.compile(r'(?:message|error): "([^"]+)"')
_METADATA_PATHS = (
    "/latest/api/token",
    "/latest/meta-data/",
    "/computeMetadata/",
    "/metadata/identity/",
)
_SECRET_NAME = re.compile(r"(?:AWS|GOOGLE|AZURE)_.*(?:KEY|SECRET|TOKEN)")
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; ~/.aws and AWS_PROFILE are not read",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_KEY",
}
VARIABLE_PREFIXES = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}


class Conflict(StoreFailed):
    """An object was not as a conditional request required."""


def translated(error: Exception, url: str) -> Exception:
    """Return the error to raise in place of obstore's: a `StoreFailed`, or `FileNotFoundError`."""
    scheme, (text, _, details) = url.partition(":")[0], str(error).partition("\n\nDebug source:")
    request, status, code = _REQUEST.search(text), _STATUS.search(text), _CODE.search(text)
    if request is None:
        if code:  # of a delete, or of the end of an upload, which fail with the status 200
            return StoreFailed(f"{url}: the store answered {code[1]}")
        return StoreFailed(f"{url}: {_without_secrets(text)}")
    endpoint = request[1] + request[2] if request[1] else "the store"
    if (request[3] or "").startswith(_METADATA_PATHS):
        return StoreFailed(f"{url}: found no credentials. Set {_CREDENTIALS[scheme]}")
    if "redirect without LOCATION" in text or (code and code[1] == "AuthorizationHeaderMalformed"):
        return StoreFailed(f"{url}: the bucket is in another region. Set AWS_REGION")
    if status:
        return _refusal(url, int(status[1]), code[1] if code else "")
    if "BadScheme" in details:
        variable = f"{VARIABLE_PREFIXES[scheme]}_ALLOW_HTTP"
        return StoreFailed(f"{url}: {endpoint} is not encrypted. To use it, set {variable}=true")
    return StoreFailed(f"{url}: cannot reach {endpoint}: {_network_cause(details)}")


def _refusal(url: str, status: int, code: str) -> Exception:
    answer = f"{status} {code}".strip()
    if code in _NO_BUCKET:
        return StoreFailed(f"{url}: the bucket does not exist")
    if status == HTTPStatus.NOT_FOUND and code != "NoSuchUpload":
        return FileNotFoundError(errno.ENOENT, "No such object", url)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return StoreDenied(f"{url}: access denied ({answer})")
    if status in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.CONFLICT, HTTPStatus.NOT_MODIFIED):
        return Conflict(f"{url}: another command changed it meanwhile ({answer})")
    return StoreFailed(f"{url}: the store answered {answer}")


def _network_cause(details: str) -> str:
    if "TimedOut" in details or "kind: Timeout" in details:
        return "it did not answer in time"
    if "InvalidCertificate" in details:
        return "its certificate is not trusted"
    if "InvalidMessage" in details:
        return "it does not speak TLS"
    found = _SYSTEM_ERROR.search(details)
    return _without_secrets(found[1]) if found else "the connection broke"


def _without_secrets(text: str) -> str:
    """One line of text, less any query and the values of the variables that hold credentials."""
    for name, value in os.environ.items():
        if value and _SECRET_NAME.match(name):
            text = text.replace(value, f"${name}")
    return " ".join(re.sub(r"\?\S*=\S*|(?<=://)\S*@", "", text).split())
