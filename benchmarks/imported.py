"""Other packages' U-Nets, imported from ONNX, against ONNX Runtime, OpenVINO and PyTorch.

    pip install --no-deps -r benchmarks/requirements-imported.txt
    python benchmarks/imported.py

Each is built by its package's own code, with untrained weights. `--folder` keeps the exports and imports for
another run, and `--profile` shows the time of each kind of node instead.
"""

import argparse
import collections
import copy
import importlib.util
import statistics
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
from torch import nn

import volnet
from volnet.network import benchmark
from volnet.network.model import read_model
from volnet.network.onnx_export import traced
from volnet.network.onnx_import.reference import difference
from volnet.spec.summary import summarise

THREADS = 2


def monai(name: str, *args: object, **options: object) -> nn.Module:
    return getattr(importlib.import_module("monai.networks.nets"), name)(*args, **options)


def torch_em(name: str, *args: object, **options: object) -> nn.Module:
    """Only its file of U-Nets is loaded, since the package imports its trainer's many dependencies."""
    path = Path(importlib.util.find_spec("torch_em").origin).parent / "model/unet.py"
    spec = importlib.util.spec_from_file_location("torch_em_unet", path)
    spec.loader.exec_module(
        module := sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    )
    return getattr(module, name)(*args, final_activation="Sigmoid", **options)


def plantseg(name: str, **options: object) -> nn.Module:
    return getattr(importlib.import_module("pytorch3dunet.unet3d.model"), name)(1, 1, **options)


def nnunet(name: str, convs: object, decoder_convs: int) -> nn.Module:
    kind = getattr(importlib.import_module("dynamic_network_architectures.architectures.unet"), name)
    stages = 1, 5, (32, 64, 128, 256, 320), nn.Conv3d, 3, (1, 2, 2, 2, 2), convs, 3, decoder_convs
    return kind(
        *stages, True, nn.InstanceNorm3d, {"affine": True}, None, None, nn.LeakyReLU, {"inplace": True}
    )


def narrow_resunet() -> nn.Module:
    """The widths and the pooling of a residual U-Net for serial sections."""
    down = [(1, 2, 2)] * 4
    return monai(
        "DynUNet", 3, 1, 3, [(1, 3, 3), 3, 3, 3, 3], [1, *down], down, (28, 36, 48, 64, 80), res_block=True
    )


NETS = {
    "monai-unet": (
        lambda: monai("UNet", 3, 1, 2, (16, 32, 64, 128, 256), (2,) * 4, num_res_units=2),
        (96, 96, 96),
    ),
    "monai-basic": (lambda: monai("BasicUNet"), (48, 64, 64)),
    "monai-segresnet": (lambda: monai("SegResNet"), (64, 96, 96)),
    "monai-attention": (lambda: monai("AttentionUnet", 3, 1, 2, (16, 32, 64, 128), (2,) * 3), (48, 64, 64)),
    "monai-28-36": (narrow_resunet, (16, 96, 96)),
    "monai-mednext": (lambda: monai("MedNeXt", kernel_size=3, use_residual_connection=True), (48, 64, 64)),
    "nnunet-plain": (lambda: nnunet("PlainConvUNet", 2, 2), (48, 64, 64)),
    "nnunet-residual": (lambda: nnunet("ResidualEncoderUNet", (1, 2, 2, 2, 2), 1), (48, 64, 64)),
    "torch-em": (lambda: torch_em("AnisotropicUNet", 1, 3, [[1, 2, 2], [2, 2, 2], [2, 2, 2]]), (16, 64, 64)),
    "pytorch-3dunet": (lambda: plantseg("UNet3D"), (20, 85, 85)),
    "pytorch-3dunet-se": (lambda: plantseg("ResidualUNetSE3D", f_maps=32, num_levels=4), (32, 64, 64)),
    "torch-em-2d": (lambda: torch_em("UNet2d", 1, 2), (512, 512)),
}


def prepared(name: str, folder: Path) -> tuple[nn.Module, torch.Tensor]:
    build, size = NETS[name]
    torch.manual_seed(0)
    module, x = build().eval(), torch.randn(1, 1, *size)
    if not (folder / f"{name}.onnx").exists():
        traced(module, args=(x,), input_names=["x"]).save(folder / f"{name}.onnx", external_data=True)
    if not (folder / name).exists():
        volnet.import_onnx(folder / f"{name}.onnx", folder / name)
    return module, x


def ours(model: Path, x: torch.Tensor) -> tuple[nn.Module, benchmark.Call]:
    network = volnet.load_model(model, threads=THREADS)
    return network, benchmark.inference(network, {"x": x if x.ndim == 5 else x[:, :, None]})


def against_peers(name: str, folder: Path, runs: int) -> None:
    sys.modules["openvino_telemetry"] = None  # OpenVINO then takes its stub, which sends nothing
    import openvino

    (module, x), exported = prepared(name, folder), str(folder / f"{name}.onnx")
    hints = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREADS,
    }
    request = openvino.Core().compile_model(exported, "CPU", hints).create_infer_request()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it spins through the next turn
    session = onnxruntime.InferenceSession(exported, options, providers=["CPUExecutionProvider"])
    layout = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
    last = copy.deepcopy(module).to(memory_format=layout)
    calls = {
        "volnet": ours(folder / name, x)[1],
        "ONNX Runtime": lambda: session.run(None, {"x": x.numpy()})[0],
        "OpenVINO": lambda: request.infer({"x": x.numpy()}, share_inputs=True, share_outputs=True)[0],
        "PyTorch": benchmark.inference(module, x),
        "channels-last": benchmark.inference(last, x.contiguous(memory_format=layout)),
    }
    results = {peer: torch.as_tensor(call()).numpy().ravel() for peer, call in calls.items()}
    medians = {peer: statistics.median(times) for peer, times in benchmark.in_turns(calls, runs).items()}
    own, medians["PyTorch"] = medians.pop("volnet"), min(medians["PyTorch"], medians.pop("channels-last"))
    others = ", ".join(f"{peer} {took / own:.1f}x" for peer, took in medians.items())
    error = difference(results["volnet"], results["PyTorch"])
    print(f"{name:18} volnet {own:.3f} s, {others}; difference from PyTorch {error:.0e}")


def profile(name: str, folder: Path, runs: int) -> None:
    network, call = ours(folder / name, torch.randn(1, 1, *NETS[name][1]))
    nodes, compute = summarise(read_model(folder / name).spec)["nodes"], network.compute_node
    seconds = collections.Counter()

    def timed(node: str, *args: object, **options: object) -> torch.Tensor:
        start, y = time.process_time(), compute(node, *args, **options)
        seconds[f"{y.shape[1]} x {y.shape[-1]} {', '.join(nodes[node]['steps'])}"] += (
            time.process_time() - start
        )
        return y

    call()
    network.compute_node = timed
    for _ in range(runs):
        call()
    print(f"{name}: {1000 * seconds.total() / runs:.0f} ms of CPU")
    for kind, took in seconds.most_common(7):
        print(f"{1000 * took / runs:7.1f} {kind}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--net", action="append", choices=NETS)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := arguments.folder or Path(temporary)).mkdir(exist_ok=True)
        for name in arguments.net or NETS:
            if not (folder / name).exists():
                prepared(name, folder)
            (profile if arguments.profile else against_peers)(name, folder, arguments.runs)
