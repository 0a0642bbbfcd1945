"""The child's side of a Worker."""

import pkgutil
import sys
import traceback
from multiprocessing.connection import Connection

from autokernel.core.errors import SetupError


def serve(target: str, connection: Connection) -> None:
    hosted = pkgutil.resolve_name(target)()
    while True:
        method, args = connection.recv()
        try:
            connection.send((None, getattr(hosted, method)(*args)))
        except (SetupError, OSError) as error:
            connection.send((error, None))
        except Exception as error:
            connection.send(("".join(traceback.format_exception(error, limit=-4)), None))


if __name__ == "__main__":
    target, descriptor = sys.argv[1:]
    del sys.argv[1:]  # a model file may parse its arguments at import
    serve(target, Connection(int(descriptor)))
