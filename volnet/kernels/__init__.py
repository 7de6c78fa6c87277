"""Compiled loops. They know arrays and addresses, and nothing of files, specs or PyTorch."""

import os
import sys

if sys.platform == "darwin":
    # There numba and PyTorch each bring an OpenMP runtime, and the two crash in one process. numba's own
    # threads serve one caller at a time, which `net.jobs.Driver`, the only parallel kernel, sees to.
    os.environ.setdefault("NUMBA_THREADING_LAYER", "workqueue")
    from numba.core.config import reload_config

    reload_config()  # numba may have been imported already
