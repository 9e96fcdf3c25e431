"""`env`."""

from typing import Any

from tunecli.api.reporting import reporting


def environment() -> dict[str, Any]:
    """The devices with their memory, precisions and fast paths, and the libraries' versions."""
    with reporting(quiet=True):
        from tunecli.api.environment import describe_environment

        return describe_environment()
