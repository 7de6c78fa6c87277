"""What a graph works out for itself: channels, crops, sizes and costs."""

import pytest

from volnet import InputError
from volnet.geometry import Box
from volnet.spec import costs
from volnet.spec.load import load_spec, parse_spec


def graph_of(nodes, *edges):
    """Each edge is `from to type options`."""
    lines = []
    for index, edge in enumerate(edges):
        source, target, rest = edge.split(" ", 2)
        lines.append(f"e{index}: {{from: {source}, to: {target}, type: {rest}}}")
    return parse_spec(f"network: {{nodes: {{{nodes}}}, edges: {{{', '.join(lines)}}}}}").graph


def channels(graph):
    return {name: node.channels for name, node in graph.nodes.items()}


def test_channels_flow_backwards_then_forwards_again():
    graph = graph_of(
        "a, b, c, d: {channels: 7}, e, f",
        "a b conv, size: 1",
        "b c identity",
        "c d max_pool, size: 2",
        "b e dropout",
        "e f reduce, axes: c",
    )
    assert channels(graph) == {"a": 1, "b": 7, "c": 7, "d": 7, "e": 7, "f": 1}


def test_a_residual_convolution_takes_the_channels_of_its_skip():
    graph = graph_of("a: {channels: 5}, b, c", "a b conv, size: 3", "a b crop", "b c conv, size: 1")
    assert channels(graph) == {"a": 5, "b": 5, "c": 3}
    assert graph.edges["e1"].offset == (1, 1, 1)


def test_a_concatenation_adds_channels_up_or_leaves_the_rest_to_one_edge():
    edges = "a b identity", "a b conv, size: 1", "b c identity"
    assert (
        graph_of("a: {channels: 2}, b: {combine: concat}, c: {channels: 9}", *edges).weight_shape("e1")[0]
        == 7
    )
    both = graph_of(
        "a, b: {combine: concat}", "a b conv, size: 1, channels: 2", "a b conv, size: 1, channels: 4"
    )
    assert channels(both)["b"] == 6
    with pytest.raises(InputError, match='how many channels edge "e0" adds'):
        graph_of("a, b: {combine: concat}", "a b conv, size: 1", "a b conv, size: 1")


def test_one_channel_is_broadcast_and_not_inferred_away():
    graph = graph_of(
        "a: {channels: 4}, gate, b: {channels: 4, combine: product}",
        "a gate reduce, axes: c",
        "a b identity",
        "gate b identity",
    )
    assert channels(graph)["gate"] == 1


def test_shared_weights_share_their_channels():
    edges = "a c conv, size: 3", "b d conv, size: 3, share: e0"
    graph = graph_of("a: {channels: 2}, b, c, d: {channels: 6}", *edges)
    assert channels(graph) == {"a": 2, "b": 2, "c": 6, "d": 6}
    assert costs.parameters(graph) == 6 * 2 * 27 + 6 + 6


def test_a_crop_into_a_node_of_its_own_is_worked_out_from_later_edges():
    graph = graph_of(
        "a, cut, b: {channels: 2}", "a cut crop", "cut b conv, size: 3", "a b conv, size: [3, 6, 9]"
    )
    assert (graph.edges["e0"].offset, graph.edges["e0"].end) == ((0, 1, 3), (0, 2, 3))


def test_inputs_at_two_scales():
    graph = graph_of(
        "fine, coarse, b: {channels: 2}", "fine b conv, size: 5", "coarse b conv_transpose, size: 2"
    )
    assert graph.patches.scale("coarse") == (2, 2, 2)
    assert graph.patches.place(Box.of((6, 6, 6), 4)) == {
        "fine": Box.of((10, 10, 10), 2),
        "coarse": Box.of((3, 3, 3), 2),
        "b": Box.of((6, 6, 6), 4),
    }


def test_a_window_that_no_size_fills_drops_a_voxel():
    graph = graph_of("a, b, c", "a b upsample, size: 2", "b c max_pool, size: 3, stride: 2")
    assert graph.patches.input_sizes((4, 5, 6)) == {"a": (5, 6, 7)}
    assert graph.shapes({"a": (5, 6, 7)})["c"] == (1, 4, 5, 6)


def test_the_benchmark_unet(shared):
    graph = load_spec(shared / "bench/unet.yaml").graph
    assert graph.shapes({"input": (132, 132, 132)})["output"] == (3, 92, 92, 92)
    with pytest.raises(InputError, match=r"Use 132 x 132 x 132 or 136 x 132 x 132\."):
        graph.shapes({"input": (134, 132, 132)})
    with pytest.raises(InputError, match=r'nothing is left of it by node "c2"\. Use 44 x 44 x 44\.'):
        graph.shapes({"input": (28, 44, 44)})
    with pytest.raises(InputError, match="has 2 channels, but the net takes 1"):
        graph.shapes({"input": (2, 44, 44, 44)})


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize("skip", ["sum", "concat"])
def test_an_anisotropic_unet(padding, skip):
    options = "widths: [2, 4, 6], kernels: [[1, 3, 3], 3, 3], pools: [[1, 2, 2], 2], residual: true"
    graph = parse_spec(f"network: {{unet: {{{options}, padding: {padding}, skip: {skip}}}}}").graph
    assert graph.patches.step == (2, 4, 4)
    assert graph.patches.field_of_view() == (18, 44, 44)
    assert graph.nodes["up0"].channels == {"sum": 2, "concat": 4}[skip]
    assert (
        graph.patches.input_sizes((2, 4, 4))["input"] == {"valid": (18, 44, 44), "same": (2, 4, 4)}[padding]
    )


def test_costs_of_a_net_that_can_be_counted_by_hand():
    graph = graph_of(
        "a: {channels: 2}, b: {channels: 3, norm: batch}, c: {channels: 5}",
        "a b conv, size: [1, 2, 2], stride: [1, 2, 2]",
        "b c conv_transpose, size: [1, 1, 2]",
    )
    shapes = graph.shapes({"a": (1, 4, 6)})  # 6 voxels in b, and 12 in c
    assert costs.parameters(graph) == (24 + 3 + 6) + (30 + 5)
    assert costs.operations(graph, shapes) == 2 * 6 * (24 + 30)
    assert costs.operations_per_voxel(graph) == 24 + 30
    assert costs.inference_memory(graph, shapes) == 4 * (48 + 18 + 2 * 60)


def test_parts_that_depend_on_the_block_are_named():
    graph = graph_of(
        "a, b: {channels: 4, norm: group}, c: {norm: batch}, d: {norm: instance}, e, f",
        "a b conv, size: 1",
        "b c reduce, axes: [y, -1]",
        "c d identity",
        "b d identity",
        "d e reduce, axes: c",
        "e f conv, size: 1",
    )
    assert graph.block_dependent == [
        'the group norm of node "b"',
        'the instance norm of node "d"',
        'the reduce over y,x of edge "e1"',
    ]
