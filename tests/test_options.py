"""An option's one declaration gives its Python keyword, its flag and its place in a recipe."""

import inspect
from dataclasses import dataclass

import click
import pytest
from volnet.cli.main import COMMANDS
from volnet.cli.main import volnet as group

import volnet
from volnet.options import BLOCK, Options, number, option, takes


@dataclass(frozen=True)
class Group(Options):
    mode: str = option("fast", "How.", choices=("fast", "exact"), shapes=True)


@dataclass(frozen=True)
class Example(Options):
    count: int = option(1, "How many.", number(int, 1), shapes=True)
    block: tuple | None = BLOCK.field()
    group: Group = Group()


@takes(Example)
def example(name, *, options):
    """An example."""
    return options


@pytest.mark.parametrize("block", ["2,3,4", "2x3x4", "[2, 3, 4]", (2, 3, 4), iter([2, 3, 4])])
def test_text_and_python_values_give_the_same_options(block):
    assert example("a", count="7", block=block, mode="EXACT") == Example(7, (2, 3, 4), Group("exact"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"count": 0}, "--count: .* 1 or more"),
        ({"count": 1.5}, "--count: .* whole number"),
        ({"count": "nan"}, "--count"),
        ({"block": (1, 2)}, "--block: .* not a size"),
        ({"mode": "exakt"}, 'Did you mean "exact"'),
    ],
)
def test_a_bad_value_is_refused_by_its_flag(given, message):
    with pytest.raises(volnet.InputError, match=message):
        example("a", **given)


def test_a_mistyped_keyword_is_not_passed_over():
    with pytest.raises(TypeError, match="cuont"):
        example("a", cuont=2)


def test_a_recipe_holds_only_what_shapes_the_result_and_is_no_default():
    assert example("a", count=1, block=8, mode="exact").shaping() == {"mode": "exact"}


@pytest.mark.parametrize("name", sorted(set(COMMANDS)))
def test_python_has_every_option_of_the_command(name):
    flags = {each.name for each in group.get_command(None, name).params if isinstance(each, click.Option)}
    printing, by_node = {"quiet", "verbose", "as_json", "as_csv", "dot"}, {"inputs", "outputs"}
    assert flags - printing - by_node <= set(
        inspect.signature(getattr(volnet, name.replace("-", "_"))).parameters
    )
