"""Compiled loops. They know arrays and addresses, and nothing of files, specs or PyTorch."""

import os
import sys

if sys.platform == "darwin":
    # There numba and PyTorch each bring an OpenMP runtime, and the two crash in one process. numba's own
    # threads serve one caller at a time, which `net.jobs.Driver`, the only parallel kernel, sees to.
    import numba

    layer = os.environ.setdefault("NUMBA_THREADING_LAYER", "workqueue")
    numba.config.THREADING_LAYER = layer  # type: ignore[attr-defined]  # numba may have read it already
