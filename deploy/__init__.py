"""Servers and command-line tools."""

from typing import TYPE_CHECKING, Any

from deploy.errors import ServerError

if TYPE_CHECKING:
    from deploy.triton_server.deploy_pytriton import DeployPyTriton

__all__ = ["DeployPyTriton", "ServerError"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `python -m deploy.query` and `--help` do not wait for torch.
    if name == "DeployPyTriton":
        from deploy.triton_server.deploy_pytriton import DeployPyTriton

        return DeployPyTriton
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
