"""The shape of the package: its layers, its wheel, and what starting it costs."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import volnet

ROOT = Path(__file__).resolve().parents[1]

# A part imports only from the rows below its own.
ROWS = [
    {"commands"},
    {"training", "zoo"},
    {"proofreading"},
    {"inference", "report"},
    {"metrics"},
    {"objects"},
    {"network", "segmentation"},
    {"spec"},
    {"targets"},
    {"affinities"},
    {"jobs"},
    {"volumes", "kernels", "synthetic"},
    {"files", "options", "fields"},
    {"geometry", "machine", "progress", "specs"},
    {"errors", "__version__"},
]
ROW_OF = {part: index for index, row in enumerate(ROWS) for part in row}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("volnet."))


def test_parts_import_only_from_the_rows_below():
    sources = [path for path in (ROOT / "volnet").rglob("*.py") if path != ROOT / "volnet/__init__.py"]
    upward = [
        f"{path.relative_to(ROOT)} imports {part}"
        for path in sources
        for own in [path.relative_to(ROOT).parts[1].removesuffix(".py")]
        for part in imported_parts(path)
        if part != own and ROW_OF.get(part, -1) <= ROW_OF[own]
    ]
    assert sources
    assert upward == []


def test_the_wheel_holds_every_module_and_spec(tmp_path):
    source, expected = tmp_path / "source", set()
    for folder, place in {"volnet": "volnet", "cli": "volnet/cli", "specs": "volnet/specs"}.items():
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        files = (path for path in (source / folder).rglob("*") if path.is_file())
        expected |= {f"{place}/{path.relative_to(source / folder).as_posix()}" for path in files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("volnet/")} == expected
        wheel.extractall(tmp_path / "site")
    script = "from volnet.cli import main; print(main.__file__); main.volnet(['describe', 'unet'])"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path / "site", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert str(tmp_path / "site") in done.stdout


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from volnet.cli.main import volnet; volnet(['--help'], standalone_mode=False)\n"
        "print(sorted({'torch', 'numba', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("[]\n")


def test_no_commands_help_imports_a_compiler_or_torch():
    script = (
        "import sys; from volnet.cli.main import COMMANDS, volnet\n"
        "for name in COMMANDS: volnet([name, '--help'], standalone_mode=False)\n"
        "print(sorted({'torch', 'numba', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("[]\n")


def test_every_public_name_loads_and_is_documented():
    assert all(getattr(volnet, name).__doc__ for name in volnet.__all__)
    with pytest.raises(AttributeError):
        volnet.no_such_job  # noqa: B018
