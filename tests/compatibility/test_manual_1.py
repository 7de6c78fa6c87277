"""A program that follows the manual of the first release still runs. Its results and defaults may improve."""

import inspect
from pathlib import Path

import pytest
import yaml
from manual_examples import check_usage, commands_in, fenced, run_examples
from volnet.cli.main import volnet as group

import volnet

HERE = Path(__file__).parent
NAMES = yaml.safe_load((HERE / "names_1.yaml").read_text(encoding="utf-8"))
PAGES = dict(
    page.split("\n", 1) for page in (HERE / "manual_1.md").read_text(encoding="utf-8").split("\n## ")[1:]
)


def is_still_shown(page):
    """Whether today's page has the same examples, which test_docs.py then runs."""
    today = HERE.parents[1] / page
    return today.exists() and set(fenced(PAGES[page])) <= set(fenced(today.read_text(encoding="utf-8")))


@pytest.mark.parametrize("page", [page for page in PAGES if page != "--help" and not is_still_shown(page)])
def test_the_examples_of_a_page_run_in_order(page, cli, request):
    run_examples(PAGES[page], cli, request)


def test_the_examples_of_the_help_parse():
    """Each stands alone, so no one set of files serves them all."""
    examples = list(commands_in(PAGES["--help"]))
    assert {words[0] for words in examples} == set(NAMES["flags"])
    for words in examples:
        check_usage(words)


@pytest.mark.parametrize("command", NAMES["flags"])
def test_every_flag_and_choice_is_accepted(command):
    params = group.get_command(None, command).params
    accepted = {flag: param for param in params for flag in param.opts + param.secondary_opts}
    for word in NAMES["flags"][command].split():
        flag, _, choices = word.partition("=")
        assert flag in accepted
        for choice in filter(None, choices.split("|")):
            accepted[flag].type(choice)


@pytest.mark.parametrize("function", NAMES["functions"])
def test_every_argument_and_keyword_is_accepted(function):
    by_position, _, keywords = (part.split() for part in NAMES["functions"][function].partition("*"))
    signature = inspect.signature(getattr(volnet, function))
    bound = signature.bind(*by_position, **{name: name for name in keywords})
    assert dict(bound.arguments) == {name: name for name in by_position + keywords}


def test_the_errors_are_caught_as_they_were():
    assert issubclass(volnet.InputError, volnet.VolnetError) and issubclass(volnet.InputError, ValueError)
