"""Python imports this as it starts, in each process that `fake_gpu` passes its search path to."""

import os
import warnings

if "TILESWEEP_FAKE_GPU" in os.environ:
    from support.fake_gpu.plug import install

    install()
    # A worker's own module has now been imported before it is run, which is harmless.
    warnings.filterwarnings("ignore", ".*found in sys.modules", RuntimeWarning)
