"""Names the extra to install when one of jetray's optional dependencies is missing."""

from importlib.util import find_spec


class MissingExtra(ModuleNotFoundError):
    """A feature needs a package that is not installed. The message has the install command."""


def require(extra: str, feature: str, *modules: str) -> None:
    """Raise `MissingExtra` unless these top-level modules are installed. None is imported."""
    for module in modules:
        if find_spec(module) is None:
            raise MissingExtra(
                f"{feature} needs {module}, which is not installed. "
                f"To install it: pip install 'jetray[{extra}]'",
                name=module,
            )
