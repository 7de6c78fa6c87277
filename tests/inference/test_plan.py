import functools
import itertools
import math

import numpy as np
import pytest
import torch
from inference_samples import chain, conv, in_one_pass, ramp, spec_of, standard

from volnet import InputError
from volnet.geometry import Box
from volnet.inference.images.scaling import measure_scaling
from volnet.inference.layout import Layout
from volnet.inference.memory import plan_memory
from volnet.inference.plan import best_plan, given_plan
from volnet.inference.predict import Predictor, predict
from volnet.inference.turns import all_turns
from volnet.inference.unpadded import unpadded
from volnet.network.build import build_network
from volnet.network.module import Network
from volnet.network.runtime import Runtime
from volnet.spec.costs import operations
from volnet.spec.normalization import Normalization
from volnet.targets.affinities import AffinityTarget
from volnet.volumes import ArrayVolume


def unet(padding, widths=(16, 32, 64)):
    return spec_of({"unet": {"widths": widths, "padding": padding}}).graph


def planning(graph, shape, engine="direct"):
    layout = Layout(graph, {"input": Box.of(shape)}, Box.of(shape))
    network = build_network(graph, Runtime(engine, "cpu"))
    return layout, functools.partial(plan_memory, network, layout, graph.outputs)


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_the_plan_fits_and_wastes_little_more_than_the_best_of_all_even_splits(padding):
    graph, shape, memory = unet(padding), (170, 160, 250), 500 << 20
    layout, needs = planning(graph, shape)

    def work(plan):
        return len(plan.tiling) * operations(graph, graph.shapes(graph.patches.input_sizes(plan.patch)))

    splits = [
        given_plan(layout, -(-np.add(shape, 2) // counts))
        for counts in itertools.product(range(1, 6), repeat=3)
    ]
    plan = best_plan(layout, memory, needs)
    assert needs(plan) <= memory
    assert work(plan) <= 1.05 * min(work(split) for split in splits if needs(split) <= memory)


def test_blocks_are_even_so_that_the_last_is_not_mostly_padding():
    layout, needs = planning(unet("valid"), (40, 40, 1001))
    tiling = best_plan(layout, 400 << 20, needs).tiling
    assert len(tiling) > 1
    assert tiling[len(tiling) - 1].size > 0.8 * tiling[0].size


def test_a_2d_net_takes_whole_sections_and_no_more_of_them_than_pays():
    layout, needs = planning(spec_of(chain(conv([1, 9, 9]), conv([1, 9, 9]))).graph, (500, 1000, 1200))
    plan = best_plan(layout, 4 << 30, needs)
    assert plan.tiling.block[1:] == (1000, 1200)
    assert needs(plan) < 2 << 30


@pytest.mark.parametrize("engine", ["direct", "auto"])
def test_a_volume_of_a_trillion_voxels_is_planned_within_memory(engine):
    layout, needs = planning(unet("same"), (10**4,) * 3, engine)
    assert 1 << 30 < needs(best_plan(layout, 2 << 30, needs)) <= 2 << 30


@pytest.mark.parametrize("engine", ["direct", "auto"])
def test_a_small_machine_does_not_underrate_the_blocks_of_large_workers(monkeypatch, engine):
    layout, needs = planning(unet("same"), (96, 96, 96), engine)
    plan = given_plan(layout, (96, 96, 96))
    needed = needs(plan)
    monkeypatch.setattr("volnet.inference.memory.usable_memory", lambda: 1 << 20)
    assert needs(plan) >= needed


def test_an_unpadded_net_takes_the_same_weights_and_less_work_for_a_block():
    def work(graph):
        patch = graph.patches.cover(Box.of((100, 100, 100)))
        return operations(graph, graph.shapes(graph.patches.input_sizes(patch.shape)))

    padded = unet("same")
    assert work(unpadded(padded)) < 0.6 * work(padded)
    Network(unpadded(padded)).load_state_dict(Network(padded).state_dict())
    assert unpadded(valid := unet("valid")) is valid


def test_too_little_memory_says_how_much_is_needed():
    layout, needs = planning(unet("valid"), (50, 50, 50))
    with pytest.raises(InputError, match=r"1.0 MB of memory is too little .* needs [0-9.]+ MB"):
        best_plan(layout, 1 << 20, needs)


def test_a_block_is_rounded_up_to_the_pooling_grid_and_one_that_spans_the_volume_is_alone():
    layout, _ = planning(unet("same"), (30, 40, 50))
    assert given_plan(layout, (5, 8, 9)).tiling.block == (8, 8, 12)
    assert len(given_plan(layout, (30, 40, 50)).tiling) == 1


def test_the_tuned_engine_touches_no_more_of_its_arena_than_planned(monkeypatch):
    from volnet.inference.memory import footprint
    from volnet.network.tuned.memory import Arena

    graph = unet("same", (16, 32))
    network, shape = build_network(graph, Runtime("winograd", "cpu")).eval(), (24, 32, 40)
    planned = footprint(network, graph.shapes({"input": shape}))
    ends, floats = [], Arena.floats

    def watched(arena, count):
        lease = floats(arena, count)
        ends.extend([lease.data_ptr(), lease.data_ptr() + 4 * count])
        return lease

    monkeypatch.setattr(Arena, "floats", watched)
    with torch.no_grad():
        network(torch.zeros(1, 1, *shape))
    assert 0.5 * planned < max(ends) - min(ends) <= 1.05 * planned


def test_predict_gives_a_region_in_one_patch_shape_and_leaves_the_net_training():
    network = build_network(unet("same", (2, 3)), Runtime("direct", "cpu"))
    image = ramp((9, 30, 41))
    volume, region, shapes = ArrayVolume(image), Box((1, 3, 5), (9, 27, 40)), []
    hook = network.register_forward_pre_hook(lambda _, args: shapes.append(args[0]["input"].shape))
    scaling = measure_scaling(volume, Normalization())
    predicted = predict(network, {"input": volume}, {"input": scaling}, region=region, memory=8 << 20)
    hook.remove()
    assert network.training
    assert len(shapes) > 1 and len(set(shapes)) == 1
    expected = in_one_pass(network.eval(), {"input": standard(image)[None]}, 12)["output"]
    np.testing.assert_allclose(predicted["output"], expected[:, *region.slices], atol=1e-5)


def test_every_tensor_of_a_block_is_on_the_nets_device(monkeypatch):
    graph, box = unet("same", (2, 3)), Box.of((6, 7, 8))
    network, volume = build_network(graph, Runtime(device="meta")).eval(), ArrayVolume(ramp(box.shape))
    turns = all_turns(graph, box, None, {"output": AffinityTarget()})[::7]
    layout = Layout(graph, {"input": box}, box, turns)
    scalings = {"input": measure_scaling(volume, Normalization())}
    predictor = Predictor(
        network, layout, {"input": volume}, scalings, graph.outputs, given_plan(layout, box.shape)
    )
    monkeypatch.setattr(predictor.transfer, "download", lambda tensor: tensor)
    context = predictor.read(block := predictor.plan.tiling[0])
    total = predictor.compute(block, context)["output"]
    assert context["input"][1].is_meta and total.is_meta
    assert math.prod(total.shape) == 3 * box.size


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_the_cpus_result():
    graph, volume = unet("same", (2, 3)), ArrayVolume(ramp((9, 30, 41)))
    job = {"input": volume}, {"input": measure_scaling(volume, Normalization())}
    cpu, gpu = (
        predict(build_network(graph, Runtime("direct", on)), *job, memory=14 << 20) for on in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu["output"], cpu["output"], atol=1e-4)
