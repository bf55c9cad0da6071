"""Forks the ranks of a gloo process group on the loopback interface, and runs scenarios on each.

`python -m tests.backends.torch.ranks DIRECTORY RANK_COUNT NAME...` writes, for each rank, the
traceback of each scenario, or an empty string. `name:a:b` calls `check_name("a", "b")`.
"""

import datetime
import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch._dynamo

from tests.backends.torch import model_scenarios, tensor_scenarios

CHECKS = vars(tensor_scenarios) | vars(model_scenarios)


def run_rank(rank, directory, rank_count, names):
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo",
        init_method=f"file://{directory}/store",
        rank=rank,
        world_size=rank_count,
        timeout=datetime.timedelta(seconds=60),
    )
    tracebacks = {}
    for name in names:
        function_name, *arguments = name.split(":")
        try:
            CHECKS[f"check_{function_name}"](*arguments)
            tracebacks[name] = ""
        except Exception:
            tracebacks[name] = traceback.format_exc()
    Path(directory, f"{rank}.json").write_text(json.dumps(tracebacks))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    directory, rank_count, names = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.chdir(directory)
    # Forked ranks share the imports, including `torch._dynamo`, which optimizers load lazily.
    torch.multiprocessing.start_processes(
        run_rank,
        (directory, rank_count, names),
        rank_count,
        start_method="spawn" if sys.platform == "darwin" else "fork",
    )
