"""Turn a function that writes instructions into machine code, and keep that on disk for later runs.

LLVM is driven directly: a routine then compiles in hundredths of a second, where numba takes seconds.
"""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir

from volnet.kernels.processor import announce, cpu_features, cpu_name, family_folder, host_features

_CHECKSUM = hashlib.sha256().digest_size
_turn = threading.Lock()


def folder() -> Path:
    return family_folder(Path(__file__).parent)


@functools.cache
def _processor() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # What the processor's name implies but the system has turned off must be named as absent.
    absent = {name for name, present in host_features().items() if not present} - cpu_features()
    features = [f"-{name}" for name in sorted(absent)] + [f"+{name}" for name in sorted(cpu_features())]
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu_name(), ",".join(features), opt=2, jit=True)


@functools.cache
def _loader() -> llvm.ExecutionEngine:
    empty = llvm.parse_assembly("")
    empty.triple = _processor().triple
    return llvm.create_mcjit_compiler(empty, _processor())


def optimised(module: ir.Module, processor: llvm.TargetMachine) -> llvm.ModuleRef:
    """The module, ready for the processor's `emit_object` or `emit_assembly`."""
    module.triple, module.data_layout = processor.triple, str(processor.target_data)
    parsed, options = llvm.parse_assembly(str(module)), llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    options.slp_vectorization = False
    passes = llvm.create_pass_builder(processor, options)
    passes.getModulePassManager().run(parsed, passes)
    return parsed


def machine_code(name: str, write: Callable[[str], ir.Module]) -> int:
    """The address of the function that `write(symbol)` defines. Equal names must mean equal code."""
    symbol = f"volnet_{hashlib.sha256(name.encode()).hexdigest()[:24]}"
    with _turn:
        loader: Any = _loader()
        if not loader.get_function_address(symbol):
            code = _stored(folder() / f"{symbol}.o") or _compile(write(symbol), folder() / f"{symbol}.o")
            loader.add_object_file(llvm.ObjectFileRef.from_data(code))
            loader.finalize_object()
        return loader.get_function_address(symbol)


def _stored(path: Path) -> bytes | None:
    """The checksum rules out a file that is damaged, or that another process is still writing."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM:]).digest() == stored[:_CHECKSUM]:
            return stored[_CHECKSUM:]
    return None


def _compile(module: ir.Module, path: Path) -> bytes:
    announce()
    code = _processor().emit_object(optimised(module, _processor()))
    with contextlib.suppress(OSError):  # which only costs a later run this compilation
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code
