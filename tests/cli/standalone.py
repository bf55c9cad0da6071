"""Run saved modules in a process that can import only their array library.

Usage: standalone.py LIBRARY DIRECTORY. Each `N.py` runs on `N.json`, and the result is `N.out`.
"""

import importlib
import runpy
import sys
from json import dumps, loads
from pathlib import Path

library, directory = sys.argv[1], Path(sys.argv[2])
for name in {"optdsl", "numpy", "mlx", "ml_dtypes", "scipy", "lark"} - {library}:
    sys.modules[name] = None
xp = importlib.import_module("mlx.core" if library == "mlx" else library)

for path in directory.glob("*.py"):
    module, job = runpy.run_path(str(path)), loads(path.with_suffix(".json").read_text())
    params = [xp.array(values, xp.float32) for values in job["params"]]
    states = [module["init"](param) for param in params]
    for grads in job["gradients"]:
        grads = [xp.array(values, xp.float32) for values in grads]
        params = module["apply"](params, grads, states, **job["inputs"])
    result = {"params": [param.tolist() for param in params]}
    result["float32"] = all(param.dtype == xp.float32 for param in params)
    path.with_suffix(".out").write_text(dumps(result))
