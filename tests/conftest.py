import os
import tempfile

# Set before anything imports the product, and inherited by every worker.
_home = tempfile.TemporaryDirectory(prefix="autokernel-tests-")
for _name in ("XDG_STATE_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "TRITON_CACHE_DIR"):
    os.environ[_name] = os.path.join(_home.name, _name.lower())
