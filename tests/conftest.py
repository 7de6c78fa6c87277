import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Several test processes share the cores, and threads that spin while they wait would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# A shell starts a background job with Ctrl-C ignored, which the tests' own processes would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "volnet",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=HealthCheck,
)
settings.load_profile("volnet")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference results, read in place."""
    if not SHARED.is_dir():
        pytest.skip("needs the folder of reference data, ../shared")
    return SHARED


@pytest.fixture
def cli():
    """Run a command in this process. It must exit with `code`, and without a traceback."""
    from click.testing import CliRunner
    from volnet.cli.main import volnet

    def run(*args, code=0):
        result = CliRunner().invoke(volnet, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture(scope="session")
def installed():
    """The installed command, for tests that need a process of their own."""
    return str(Path(sys.executable).with_name("volnet"))


@pytest.fixture(scope="session")
def imports_torch():
    """Whether a command, which must succeed, loads PyTorch."""
    script = (
        "import sys; from volnet.cli.main import volnet\n"
        "volnet(sys.argv[1:], standalone_mode=False); print('torch' in sys.modules)"
    )

    def run(*args):
        done = subprocess.run([sys.executable, "-c", script, *map(str, args)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[-1] == "True"

    return run
