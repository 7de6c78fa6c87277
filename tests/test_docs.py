"""The examples in the manual and in `--help` work, and the manual's links lead somewhere."""

import re
import runpy
from pathlib import Path

import click
import pytest
from manual_examples import can_run, check_usage, commands_in, fenced, run_examples
from volnet.cli.main import COMMANDS

import volnet

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
TUTORIAL = "docs/tutorial.md"


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL])
def test_the_examples_of_a_page_run_in_order(page, cli, request):
    run_examples(read(page), cli, request)


def test_the_tutorial_runs_as_written_in_an_empty_folder(cli, tmp_path, monkeypatch):
    """Only its images are smaller, and its training shorter."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("volnet.commands.demo.SHAPES", {"train": (24, 40, 40), "test": (16, 32, 40)})
    script = "".join(code for language, code in fenced(read(TUTORIAL)) if language == "sh")
    for words in commands_in(script.replace("--steps 300", "--steps 2")):
        flags = check_usage(words)
        if words[0] == "demo" or can_run(words):
            cli(*words, *["--engine", "direct"] * ("--engine" in flags))

    assert volnet.read_volume("objects.tif").shape == volnet.read_volume("new.tif").shape
    named = re.findall(r"`([\w/]+\.\w+)`|\(pictures/(.*?)\)", read(TUTORIAL))
    assert named and [name for name in map("".join, named) if not Path(name).exists()] == []


def test_the_reference_of_options_is_current():
    page = runpy.run_path(ROOT / "docs/write_options.py")["page"]
    assert read("docs/options.md") == page(), "Run: make options"


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_every_help_has_an_example_that_parses(cli, name):
    examples = list(
        commands_in(cli(*name.split(), "--help").stdout.partition("Example")[2].partition("Options:")[0])
    )
    assert examples and name in ["", *(words[0] for words in examples)]
    for words in examples:
        check_usage(words)


def test_a_wrong_example_would_be_noticed():
    with pytest.raises(click.BadParameter):
        check_usage(*commands_in("volnet segment a.h5 b.h5 \\\n  --method none | cat"))


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "CONTRIBUTING.md", "data/README.md"])
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read(page)):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", read(target))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                link
            )


def test_every_page_command_and_function_is_listed():
    assert [page for page in PAGES[1:] if f"]({page})" not in read("README.md")] == []
    assert [name for name in COMMANDS if f"| `{name}" not in read("docs/commands.md")] == []
    assert [name for name in volnet.__all__ if name not in read("docs/python.md")] == []
