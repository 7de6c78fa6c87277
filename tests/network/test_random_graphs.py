"""What the graph infers, against what the net really does."""

import pytest
import torch
from network.random_nets import named, random_graph, random_inputs

from volnet.geometry import Box
from volnet.network.build import build_network
from volnet.network.module import Network
from volnet.network.runtime import Runtime
from volnet.spec.dump import dump_spec
from volnet.spec.load import Spec, parse_spec


class Recording(Network):
    def compute_node(self, name, *args, **options):
        value = super().compute_node(name, *args, **options)
        self.seen[name] = tuple(value.shape[1:])
        return value


@pytest.mark.parametrize("seed", range(40))
def test_inferred_shapes_are_the_real_ones(seed):
    graph = random_graph(seed, local=seed % 2)
    patch = graph.patches.round_up((3, 4, 5))
    inputs = random_inputs(graph, patch, batch=2)
    network = Recording(graph)
    network.seen = {name: tuple(value.shape[1:]) for name, value in inputs.items()}
    outputs = named(graph, network(inputs))
    assert network.seen == graph.shapes(graph.patches.input_sizes(patch))
    assert outputs[graph.outputs[0]].shape[2:] == patch
    boxes = graph.patches.place(Box.of(patch))
    assert {name: boxes[name].shape for name in outputs} == {n: v.shape[2:] for n, v in outputs.items()}

    sum(output.square().sum() for output in outputs.values()).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


@pytest.mark.parametrize("seed", range(30))
@torch.no_grad()
def test_inferred_fields_of_view_are_the_real_ones(seed):
    """A plane of NaN in the input reaches exactly the output voxels that depend on it."""
    graph = random_graph(seed)
    patches, network = graph.patches, Network(graph).double().eval()
    source, output = graph.inputs[0], graph.outputs[0]
    for axis in range(3):
        wanted = Box.of(patches.step[axis] if each == axis else 1 for each in range(3))
        run = patches.cover(wanted)
        box = patches.place(run)[source]
        inputs = random_inputs(graph, run.shape, box.shape[axis], torch.float64)
        for plane, volume in enumerate(inputs[source]):
            volume.select(axis + 1, plane).fill_(torch.nan)
        reached = named(graph, network(inputs))[output].isnan().movedim(axis + 2, 1).flatten(2).any(2)
        extents = []
        for voxel in range(wanted.stop[axis]):
            planes = reached[:, voxel - run.start[axis]].nonzero() + box.start[axis]
            first, stop = patches.reads(output, axis, voxel - run.start[axis])[source]
            assert (box.start[axis] + first, box.start[axis] + stop) == (planes.min(), planes.max() + 1)
            extents.append(stop - first)
        assert patches.field_of_view()[axis] == max(extents)


@pytest.mark.parametrize("seed", range(30))
@torch.no_grad()
def test_a_covering_patch_gives_what_a_larger_one_does(seed):
    graph = random_graph(seed)
    patches, network = graph.patches, Network(graph).double().eval()
    wanted = Box((1, 2, 5), (3, 3, 8))
    outer, inner = (patches.place(patches.cover(box)) for box in (wanted.grow(3), wanted))
    inputs = random_inputs(graph, outer[graph.outputs[0]].shape, dtype=torch.float64)
    whole = named(graph, network(inputs))
    cut = {name: value[..., *inner[name].relative_to(outer[name]).slices] for name, value in inputs.items()}
    for name, part in named(graph, network(cut)).items():
        own = patches.on_grid(wanted, name)
        assert inner[name].contains(own)
        expected = whole[name][..., *own.relative_to(outer[name]).slices]
        torch.testing.assert_close(part[..., *own.relative_to(inner[name]).slices], expected)


@pytest.mark.parametrize("seed", range(20))
def test_a_dumped_spec_is_the_same_net(seed):
    graph = random_graph(seed, local=False)
    again = parse_spec(dump_spec(Spec("random", graph))).graph
    assert (again.nodes, again.edges) == (graph.nodes, graph.edges)
    assert (again.inputs, again.outputs) == (graph.inputs, graph.outputs)


@pytest.mark.parametrize("seed", range(100, 112))
def test_the_default_engine_runs_and_trains_any_graph(seed):
    graph = random_graph(seed, local=seed % 2)
    tuned, exact = build_network(graph, Runtime(device="cpu")).eval(), Network(graph).double().eval()
    inputs = random_inputs(graph, (4, 5, 6), batch=2)
    results = []
    for network, dtype in ((tuned, torch.float32), (exact, torch.float64)):
        given = {name: value.to(dtype) for name, value in inputs.items()}
        with torch.no_grad():
            predicted = named(graph, network(given))
        sum(output.sin().sum() for output in named(graph, network(given)).values()).backward()
        gradients = [parameter.grad.flatten() for parameter in network.parameters()]
        results.append((torch.cat([output.flatten() for output in predicted.values()]), torch.cat(gradients)))
    for ours, reference, tolerance in zip(*results, (1e-4, 1e-3), strict=True):
        assert (ours - reference).abs().max() <= tolerance * max(reference.abs().max(), 1e-2)
