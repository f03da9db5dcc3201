"""Imports all of jetray, for tests that inspect it."""

import importlib
import pkgutil


def import_all(package="jetray"):
    """Return each module below a package, but `jetray.locust`, which would patch this process."""
    modules = []
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        if found.name != "jetray.locust" and not found.name.endswith("__main__"):
            modules.append(importlib.import_module(found.name))
            modules += import_all(found.name) if found.ispkg else []
    return modules
