"""What the shipped nets' kernels would do on machines that are not at hand, as lines of JSON.

python tests/engines/other_machines.py code TARGET NET    the instructions of each inner loop in training
python tests/engines/other_machines.py balance [NET...]   how the work divides among 64 threads

It takes a process of its own, because it replaces the kernels and their vector width.
"""

import ctypes
import heapq
import itertools
import json
import math
import platform
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from llvmlite import binding as llvm
from llvmlite import ir

from volnet import machine
from volnet.kernels import processor
from volnet.network.runtime import Runtime
from volnet.spec.load import SHIPPED, load_spec

THREADS = 64
NETS = sorted(
    path.stem for path in SHIPPED.glob("*.yaml") if not re.search(r"(?m)^network: \w", path.read_text())
)
BLOCK_VOXELS = 2**21  # of a block at inference


class Target(NamedTuple):
    triple: str
    cpu: str
    kilobytes: tuple[int, int, int]  # a thread's share of each cache


TARGETS = {
    "xeon": Target("x86_64-unknown-linux-gnu", "sapphirerapids", (48, 2048, 2048)),
    "m1": Target("arm64-apple-darwin", "apple-m1", (128, 3072, 3072)),
    "graviton": Target("aarch64-unknown-linux-gnu", "neoverse-v1", (64, 1024, 1024)),
}

_BASIC = "(add|sub|mul|div)"
# In the syntaxes of x86, Apple and Arm. Only instructions on whole registers are "fused" or "plain".
INSTRUCTIONS = {
    "all": r"^\s+[a-z]",
    "fused": r"^\s+(vfn?m(add|sub)\d+ps\s.*%zmm|fml[as]\b.*\.4s)",
    "plain": rf"^\s+(v{_BASIC}ps\s.*%zmm|f{_BASIC}\b.*\.4s)",
    "narrow": rf"^\s+(v({_BASIC}|fn?m\w+)[ps]s\s(?!.*%zmm)|f({_BASIC}|ml[as]|madd)\b(?!.*\.4s))",
    "spilled": r"(16|32|64)-byte (Folded )?(Spill|Reload)",
}


def pretend(target):
    """Must precede the first import of the net's kernels."""
    from volnet.kernels.net import native  # noqa: F401 (it goes on compiling for this processor)

    platform.machine = lambda: target.triple.partition("-")[0]
    processor.cpu_features = lambda: frozenset({"avx512f"})
    machine.cache_sizes = lambda: machine.CacheSizes(*(size << 10 for size in target.kilobytes))


def run_net(name, job, threads):
    """One block, or one step's passes. Plans go by their estimates."""
    from volnet.network.build import build_network
    from volnet.network.tuned import tuning

    tuning._WORTH_TIMING, torch.get_num_threads = math.inf, lambda: threads
    spec, training = load_spec(name), job == "training"
    batch, patch = (spec.train.batch, spec.train.patch) if training else (1, _block(spec.train.patch))
    sizes = spec.graph.patches.input_sizes(spec.graph.patches.round_up(patch))
    inputs = {
        node: torch.zeros(batch, spec.graph.nodes[node].channels, *size) for node, size in sizes.items()
    }
    with torch.set_grad_enabled(training):
        outputs = (
            build_network(spec.graph, Runtime(device="cpu", threads=1)).train(training).compute(inputs, False)
        )
    if training:
        sum(y.sum() for y in outputs.values()).backward()


def _block(patch):
    return [round(size * (BLOCK_VOXELS / math.prod(patch)) ** (1 / 3)) for size in patch]


def name_of(write):
    return f"{write.__module__.rpartition('.')[2]}.{write.__name__}"


def inner_loops(assembly):
    """Each loop that holds no other, found by the comments that LLVM writes."""
    blocks = re.split(r"(?m)^(?=\.?LBB\d+_\d+:|\S+ %bb\.\d+:)", assembly)
    for header in blocks:
        if "Inner Loop Header" in header:
            label = re.match(r"\.?L(BB\d+_\d+)", header)[1]
            yield "".join(block for block in blocks if block is header or f"Header={label} " in block)


def code(target_name, net):
    pretend(target := TARGETS[target_name])
    from volnet.kernels.net import jobs, native, products, threads

    asked = {}
    jobs.compiled = lambda *routine: asked.setdefault(routine, len(asked) + 1)
    threads.run_pieces = lambda *_: None
    run_net(net, "training", 2)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    cpu = llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, opt=2, jit=True)
    cpu.set_asm_verbosity(True)
    # Of each routine, one form for each width of a product.
    forms = {(r[0], *[c for c in r[1] if type(c) in (int, products.Panels)][-1:]): r for r in asked}
    for write, constants, direct in forms.values():
        module = native.optimised(jobs.write_module(write, constants, direct, "routine"), cpu)
        for loop in inner_loops(cpu.emit_assembly(module)):
            counts = {kind: len(re.findall(form, loop, re.M)) for kind, form in INSTRUCTIONS.items()}
            yield {"routine": name_of(write), "constants": " ".join(map(str, constants)), **counts}


def _is_work(instruction):
    """A vector's arithmetic, or its way to or from memory. A product counts as fused with a sum."""
    if instruction.opname in ("load", "store"):
        return _handles_floats(instruction) and instruction.operands[-1].opname != "alloca"
    return instruction.opname in ("fadd", "fsub", "fdiv", "fcmp")


def _handles_floats(instruction):
    value = instruction.operands[0] if instruction.opname == "store" else instruction
    return isinstance(value.type, ir.VectorType | ir.FloatType)


def counting(module):
    """The routine with its loops and calls, which counts its work on floats instead of doing it."""
    function, word = next(each for each in module.functions if each.blocks), ir.IntType(64)
    total, builder = ir.GlobalVariable(module, word, "volnet_work"), ir.IRBuilder()
    builder.position_at_start(function.entry_basic_block)
    builder.store(word(0), own := builder.alloca(word))
    for block in function.blocks:
        work = word(sum(map(_is_work, block.instructions)))
        block.instructions = [each for each in block.instructions if not _handles_floats(each)]
        builder.position_before(block.terminator)
        builder.store(count := builder.add(builder.load(own), work), own)
        if isinstance(block.terminator, ir.Ret):
            builder.store(builder.add(builder.load(total), count), total)
    return module


def span(pieces):
    """When the last piece ends. As in the pool, a thread does its own range, and then the backs of others."""
    count = min(THREADS, len(pieces))
    ranges = [pieces[t * len(pieces) // count : (t + 1) * len(pieces) // count] for t in range(count)]
    ends = [(0, thread) for thread in range(count)]
    for _ in pieces:
        end, thread = ends[0]
        left = next(filter(None, ranges[thread:] + ranges[:thread]))
        heapq.heapreplace(ends, (end + left.pop(0 if left is ranges[thread] else -1), thread))
    return max(ends, default=(0, 0))[0]


def balance(*nets):
    """`speedup` is one thread's work over that of the busiest of 64, added up over the kernels' launches."""
    pretend(TARGETS["xeon"])
    from volnet.kernels.net import jobs, native, threads

    counter, names, launches = ctypes.c_int64(), {}, []
    llvm.add_symbol("volnet_work", ctypes.addressof(counter))

    def compiled(write, constants, direct):
        entry = native.machine_code(
            f"{name_of(write)}{constants}{Path(__file__).read_text()}",
            lambda symbol: counting(jobs.write_module(write, constants, direct, symbol)),
        )
        names[entry] = name_of(write)
        return entry

    def run_pieces(entry, arguments, pieces, scratch):
        run, memory = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(entry), jobs.aligned_floats(scratch)
        launches.append((names[entry], works := []))
        for piece in range(pieces):
            counter.value = 0
            run(arguments.buffer_info()[0], piece, jobs.address_of(memory))
            works.append(counter.value)

    def launched(*how):
        launches.clear()
        run_net(*how)
        return list(launches)

    jobs.compiled, threads.run_pieces, jobs.Pointer.prefetch = compiled, run_pieces, lambda _: None
    for net, job in itertools.product(nets or NETS, ("inference", "training")):
        alone, shared = sum(sum(works) for _, works in launched(net, job, 1)), launched(net, job, THREADS)
        time = sum(span(works) for _, works in shared)
        idle, kernel, pieces = max((span(w) - sum(w) / THREADS, name, len(w)) for name, w in shared)
        worst = {"kernel": kernel, "pieces": pieces, "idle_share": round(idle / time, 3)}
        yield {"net": net, "job": job, "speedup": round(alone / time, 1), "worst_launch": worst}


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy meets values that no kernel wrote
    for row in {"code": code, "balance": balance}[sys.argv[1]](*sys.argv[2:]):
        sys.stdout.write(json.dumps(row) + "\n")
