from typing import Any

from tunecli.callbacks.console import reporting


def environment() -> dict[str, Any]:
    """Returns the devices with their memory, precisions and fast paths, and the libraries' versions."""
    with reporting(quiet=True):
        from tunecli.training.environment import describe_environment

        return describe_environment()
