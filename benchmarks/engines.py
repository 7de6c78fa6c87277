"""The CPU engine against its peers, on the reference U-Net and on ZNN's own nets.

    pip install -r benchmarks/requirements-engines.txt
    python benchmarks/engines.py pytorch peers threads busy accuracy startup
    python benchmarks/engines.py pytorch --net shipped

It reads the nets in ../shared. `peers` needs a C++ compiler for torch.compile. On an AVX-512 machine,
`--avx2` holds volnet and PyTorch to AVX2.
"""

import argparse
import contextlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["TORCHINDUCTOR_FREEZING"] = "1"  # lets torch.compile pack the weights once and fuse activations
if "--avx2" in sys.argv:  # each library reads these as it loads
    os.environ.update(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma")
    os.environ.update(ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2")

if {"pytorch", "peers"} & set(sys.argv):
    import torch  # before volnet can shorten its threads' spinning, so that it runs at its best

import volnet  # isort: skip
import torch  # isort: skip
from volnet.network import benchmark
from volnet.network.model import Model, write_model
from volnet.network.module import Network
from volnet.network.tuned.layer import Layer
from volnet.network.tuned.tiled import Tiled
from volnet.network.tuned.tiling import cut_layer
from volnet.network.tuned.tuning import methods
from volnet.spec.load import load_spec

SHARED = Path(__file__).resolve().parents[2] / "shared"
THREADS = 2
JOBS = ("inference", "training")

# A net's file, its input sizes for inference and for training, and the batch in training.
NETS = {
    "unet": (SHARED / "bench/unet.yaml", *benchmark.NETS["unet"], 1),
    "N4_relu": (SHARED / "znn/nets/N4_relu.znn", *benchmark.NETS["n4"], 1),
    "zinet": (SHARED / "znn/nets/zinet.znn", *benchmark.NETS["zinet"], 1),
    "VD2D3D": (SHARED / "znn/nets/VD2D3D.znn", (8, 244, 244), (6, 148, 148), 1),
    "bench_3d_5": (SHARED / "znn/nets/bench_3d_5.znn", (108, 108, 108), (84, 84, 84), 1),
    "bench_2d_20": (SHARED / "znn/nets/bench_2d_20.znn", (4, 425, 425), (4, 369, 369), 1),
    "shipped": ("unet", (128, 128, 128), (40, 40, 40), 2),
}
MAIN = list(NETS)[:3]


def make_model(name: str, folder: Path) -> Path:
    source, model = NETS[name][0], folder / name
    if str(source).endswith(".znn"):
        volnet.import_znn(source, model)
    else:
        spec = load_spec(source)
        write_model(model, Model(spec, Network(spec.graph).state_dict()))
    return model


def count_products(network: Network, size: tuple[int, ...], batch: int, train: bool) -> float:
    """The operations of the matrix products that the chosen plans do. Their transforms are left out."""
    graph, total = network.graph, 0
    for key, plan in network.choices.items():
        edge, purpose, shape = key.rsplit(" ", 2)
        (outputs, inputs, *kernel), (_, *voxels) = graph.weight_shape(edge), map(int, shape.split("x"))
        layer = Layer(batch, inputs, outputs, tuple(voxels), tuple(kernel), graph.dilation(edge))
        if isinstance(method := methods(layer.kernel, layer.stride)[plan], Tiled):
            cut = cut_layer(layer, method.along, False, THREADS)
            each = cut.columns * cut.steps * method.points * (1 + (purpose == "gradients"))
        else:  # which lists the two gradients apart
            each = batch * math.prod((*voxels, *kernel)) * (purpose != "gradients")
        total += 2 * inputs * outputs * each * (train != (purpose == "infer"))
    shapes = graph.shapes(graph.input_sizes(size))
    for name, edge in graph.edges.items():
        if edge.type == "conv_transpose":
            total += (
                2 * batch * math.prod((*graph.weight_shape(name), *shapes[edge.source][1:])) * (1 + 2 * train)
            )
    return total


def against_pytorch(name: str, model: Path, runs: int) -> None:
    _, *sizes, batch = NETS[name]
    for train, size in enumerate(sizes):
        network = volnet.load_model(model, threads=THREADS)
        if name == "bench_2d_20":  # with its own starting weights every output is 0, which compares nothing
            network.weight("conv6").data.abs_()
        r = benchmark.compare(network, size, train=bool(train), runs=runs, batch=batch if train else 1)
        peak = benchmark.peak_operations_per_second(THREADS)
        products = count_products(network, size, batch if train else 1, bool(train))
        print(
            f"{name:12} {JOBS[train]:9} {r.seconds:.3f} s, PyTorch {r.plain_seconds:.3f} s: "
            f"{r.speedup:.1f}x ({r.slowest_speedup:.1f} to {r.fastest_speedup:.1f}), "
            f"difference {r.error:.0e}; of the peak of {peak / 1e9:.0f} GFLOP/s, "
            f"products {products / r.seconds / peak:.0%}, "
            f"as a direct convolution {r.operations / r.seconds / peak:.0%}"
        )


def against_peers(name: str, model: Path, runs: int) -> None:
    sys.modules["openvino_telemetry"] = None  # OpenVINO then takes its stub, which sends nothing
    import onnxruntime
    import openvino

    network, exported = volnet.load_model(model, threads=THREADS), str(model.with_suffix(".onnx"))
    inputs = benchmark.random_inputs(network, NETS[name][1])
    arrays = {node: x.numpy() for node, x in inputs.items()}
    volnet.export(model, exported)

    core = openvino.Core()
    graph = core.read_model(exported)
    graph.reshape({node: list(x.shape) for node, x in arrays.items()})
    hints = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREADS,
    }
    request = core.compile_model(graph, "CPU", hints).create_infer_request()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it spins through the next turn
    session = onnxruntime.InferenceSession(exported, options, providers=["CPUExecutionProvider"])
    calls = {
        "volnet": benchmark.inference(network, inputs),
        "OpenVINO": lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0],
        "ONNX Runtime": lambda: session.run(None, arrays)[0],
        "torch.compile": benchmark.inference(
            torch.compile(benchmark.plain_forms(network)[-1], dynamic=False), inputs
        ),
    }
    results = [torch.as_tensor(call()) for call in calls.values()]
    difference = max(relative_error(result, results[0]) for result in results[1:])
    medians = {peer: statistics.median(times) for peer, times in benchmark.in_turns(calls, runs).items()}
    own = medians.pop("volnet")
    others = ", ".join(f"{peer} {took:.3f} s ({took / own:.1f}x)" for peer, took in medians.items())
    print(f"{name:12} volnet {own:.3f} s, {others}; difference {difference:.0e}")
    torch.compiler.reset()


def own_work(name: str, model: Path, train: int, threads: int) -> benchmark.Call:
    """A pass or a step on so many threads, warmed up."""
    _, *sizes, batch = NETS[name]
    network = volnet.load_model(model).train(bool(train))
    inputs = benchmark.random_inputs(network, sizes[train], batch if train else 1)
    work = (benchmark.training_step if train else benchmark.inference)(network, inputs)

    def run() -> None:
        torch.set_num_threads(threads)
        work()

    run()
    return run


def mean_seconds(call: benchmark.Call) -> float:
    """Of calls in a row for about a second, as a command makes them."""
    times = [benchmark.seconds(call)]
    while sum(times) < 1:
        times.append(benchmark.seconds(call))
    return statistics.mean(times)


def on_threads(name: str, model: Path, runs: int) -> None:
    for train, job in enumerate(JOBS):
        calls = [own_work(name, model, train, threads) for threads in (1, 2)]
        one, two = map(statistics.median, zip(*(map(mean_seconds, calls) for _ in range(runs)), strict=True))
        print(f"{name:12} {job:9} one thread {one:.3f} s, two {two:.3f} s: {one / two:.2f}x")


def beside_a_busy_process(name: str, model: Path, runs: int) -> None:
    """On a machine with more than two cores, start this under `taskset -c 0,1`."""
    for train, job in enumerate(JOBS):
        call, times = own_work(name, model, train, THREADS), []
        for _ in range(runs):
            alone = mean_seconds(call)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
                try:
                    times.append((alone, mean_seconds(call)))
                finally:
                    other.kill()
        alone, beside = map(statistics.median, zip(*times, strict=True))
        print(f"{name:12} {job:9} alone {alone:.3f} s, beside it {beside:.3f} s: {alone / beside:.2f}x")


def relative_error(ours: torch.Tensor, exact: torch.Tensor) -> float:
    return float((ours - exact).abs().max() / exact.abs().max())


def against_float64(name: str, model: Path, runs: int) -> None:
    """At the training size. Each parameter's gradient is compared with its own largest value."""
    found = {}
    for label, engine, dtype in (
        ("exact", "direct", torch.float64),
        ("volnet", "auto", torch.float32),
        ("PyTorch float32", "direct", torch.float32),
    ):
        network = volnet.load_model(model, engine=engine, threads=THREADS).to(dtype)
        y = network(
            {node: x.to(dtype) for node, x in benchmark.random_inputs(network, NETS[name][2]).items()}
        )
        (y - 0.5).square().mean().backward()
        found[label] = y.detach(), *(parameter.grad for parameter in network.parameters())
    exact = found.pop("exact")
    for label, tensors in found.items():
        output, *gradients = map(relative_error, tensors, exact)
        print(f"{name:12} {label:15} output {output:.0e}, gradients {max(gradients):.0e}")


def starting(name: str, model: Path, runs: int) -> None:
    """Whole processes, with an empty cache and then a full one. A second call's time is taken off."""
    script = (
        "import time, torch, volnet\n"
        f"net, x = volnet.load_model({str(model)!r}), torch.zeros(1, 1, *{NETS[name][1]})\n"
        "with torch.inference_mode(): net(x); start = time.perf_counter(); net(x)\n"
        "print(2 * (time.perf_counter() - start))"
    )
    with tempfile.TemporaryDirectory() as cache:

        def process(*command: str) -> float:
            done, environment = [], os.environ | {"VOLNET_CACHE": cache}
            took = benchmark.seconds(lambda: done.append(subprocess.check_output(command, env=environment)))
            with contextlib.suppress(ValueError):
                took -= float(done[0])
            return took

        def median(*command: str) -> float:
            return statistics.median(process(*command) for _ in range(runs))

        first, later = process(sys.executable, "-c", script), median(sys.executable, "-c", script)
        bare = median(sys.executable, "-c", "import torch")
        usage = median(str(Path(sys.executable).with_name("volnet")), "--help")
    print(
        f"{name:12} first {first:.1f} s, later {later:.1f} s, import torch {bare:.1f} s, --help {usage:.2f} s"
    )


PARTS = {
    "pytorch": against_pytorch,
    "peers": against_peers,
    "threads": on_threads,
    "busy": beside_a_busy_process,
    "accuracy": against_float64,
    "startup": starting,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--net", action="append", choices=NETS)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--avx2", action="store_true")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for part in arguments.parts:
        print(f"== {part}")
        for name in arguments.net or {"pytorch": NETS, "peers": MAIN}.get(part, [*MAIN, "shipped"]):
            with tempfile.TemporaryDirectory() as folder:
                PARTS[part](name, make_model(name, Path(folder)), arguments.runs)
