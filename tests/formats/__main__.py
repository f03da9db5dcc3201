"""python -m tests.formats: keeps a fixture of the formats that this checkout writes."""

import asyncio
import tempfile
from pathlib import Path

from tests.formats.fixture import KEPT, pack

archive = Path(__file__).with_name(f"{len(KEPT) + 1:02}.tar.xz")
with tempfile.TemporaryDirectory() as root:
    asyncio.run(pack(Path(root), archive))
print(f"wrote {archive}")
