"""The other end of `process.fresh`."""

import faulthandler
import gc
import importlib.util
import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    del sys.path[0]
    faulthandler.enable()
    gc.set_threshold(100_000)  # at the usual 700, collecting takes a tenth of vLLM's import
    if sys.argv[2:] != ["bare"]:
        import vllm_hijack  # noqa: F401

    exchange = Path(sys.argv[1])
    module_name, source, name, args = pickle.loads(exchange.read_bytes())
    spec = importlib.util.spec_from_file_location(module_name, source)
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    exchange.write_bytes(pickle.dumps(getattr(module, name)(*args)))
