"""Names the version of jetray that is installed, down to its source files."""

import hashlib
import os
from importlib import metadata
from pathlib import Path

_PACKAGE = Path(__file__).parent
_DIGEST_CHARACTERS = 8


def running() -> str:
    """Return the release number and a digest of the source, as in `0.1.0+5f0c1d2e`.

    The number alone would not tell two checkouts apart. It reads the files as they are now, so a
    process that runs for long calls it once, when it starts.
    """
    paths = [
        Path(folder, name).relative_to(_PACKAGE)
        for folder, _, names in os.walk(_PACKAGE, followlinks=True)
        for name in names
        if name.endswith(".py") and name[:-3].isidentifier()
    ]
    digest = hashlib.sha256()
    for path in sorted(map(str, paths)):
        digest.update(f"\0{path}\0".encode() + (_PACKAGE / path).read_bytes())
    return f"{metadata.version('jetray')}+{digest.hexdigest()[:_DIGEST_CHARACTERS]}"
