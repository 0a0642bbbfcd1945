"""`autokernel mcp`."""

from autokernel.cli.exits import guarded
from autokernel.core.errors import SetupError


@guarded()
def mcp() -> None:
    """Serve MCP on stdio, so that a coding agent can start a run and be its coder and judge."""
    try:
        from autokernel.cli.mcp_server import server
    except ModuleNotFoundError as error:
        raise SetupError(
            f"This needs the package {error.name}. In autokernel's folder, run: pip install -e '.[mcp]'"
        ) from error
    server.run()
