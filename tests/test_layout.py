"""The tree stays easy to find one's way in. import-linter holds the layers; see pyproject.toml."""

import os
from pathlib import Path

ROOT = Path(__file__).parent.parent
MAX_FILES = 15


def packages(top):
    """Return each Python package below a folder, with the names of its modules."""
    return {
        Path(folder).relative_to(ROOT / top): [n for n in names if n.endswith(".py")]
        for folder, _, names in os.walk(ROOT / top, followlinks=True)
        if "__init__.py" in names
    }


def test_no_package_has_too_many_modules():
    sizes = {
        f"{top}/{folder}": len(modules) - 1
        for top in ("jetray", "loadtest", "tests")
        for folder, modules in packages(top).items()
    }
    assert len(sizes) > 50
    assert {folder: size for folder, size in sizes.items() if size > MAX_FILES} == {}


def test_the_tests_of_a_package_are_in_folders_named_as_its_own():
    source = packages("jetray").keys()
    mirrored = {folder for folder in packages("tests") if Path(*folder.parts[:1]) in source}
    assert len(mirrored) > 20
    assert mirrored - source == set()
