"""The `volnet` command: finds the subcommand, and turns failures into a message and an exit code."""

import atexit
import gc
import importlib
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

import click
from click.shell_completion import CompletionItem

from volnet import __version__
from volnet.errors import Interrupted, VolnetError, cause_of, did_you_mean

# The summaries stand here so that `volnet --help` and completion import no command.
COMMANDS = {
    "demo": "Run the whole pipeline on a generated sample.",
    "init": "Write a spec planned from the data and the machine.",
    "train": "Train a net, or resume its training.",
    "predict": "Turn an image, or a folder of them, into labels.",
    "infer": "Run the net over a volume of any size.",
    "segment": "Turn affinities into labels.",
    "evaluate": "Score labels or affinities against true labels.",
    "proofread": "Answer questions about doubtful places, and correct the labels.",
    "measure": "Write a table of the objects' sizes, shapes and intensities.",
    "mesh": "Write a closed surface for each object.",
    "skeletonize": "Write centre lines with radii for each object.",
    "view": "Look at volumes in Neuroglancer, or draw their sections.",
    "describe": "Show what a spec, a model or a volume holds.",
    "convert": "Copy volumes into another format.",
    "import-onnx": "Turn another program's net into a model.",
    "import-znn": "Turn a ZNN net and its checkpoint into a model.",
    "export": "Write a model as ONNX, or as a bioimage.io package.",
    "bench": "Time volnet against plain PyTorch on this machine.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        from .options import TEXT

        command = importlib.import_module(f".{cmd_name.replace('-', '_')}", __package__).command
        for param in command.params:
            if param.type is click.STRING:
                param.type = TEXT
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f'"{args[0]}" is not a command. {did_you_mean(args[0], COMMANDS)}')
        return super().resolve_command(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [
            CompletionItem(name, help=text) for name, text in COMMANDS.items() if name.startswith(incomplete)
        ]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except VolnetError as error:
            _fail(f"Error: {error}", error.exit_code)
        except Interrupted as stop:
            _fail(str(stop), 128 + stop.signal)
        except KeyboardInterrupt:
            _fail("Interrupted.", 128 + signal.SIGINT)
        except MemoryError:
            _fail("Error: out of memory. Use a smaller --memory, --block, --region or patch.", 1)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of stdout has gone
        except OSError as error:
            _fail(f"Error: {cause_of(error)}.", 1)


def _fail(message: str, code: int) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(code)


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise Interrupted(number)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="volnet", message="%(prog)s %(version)s")
def volnet() -> None:
    """Turn 3D microscopy into segmented objects.

    \b
    Examples:
      volnet train unet --raw em.h5:/raw --labels em.h5:/labels --minutes 10 --out run
      volnet predict run new.h5 labels.h5
      volnet predict run 'stacks/*.tif' 'out/{name}.tif'

    \b
    For completion with Tab, add this to ~/.bashrc (zsh_source for zsh):
      eval "$(_VOLNET_COMPLETE=bash_source volnet)"
    """


def _house_matplotlib() -> None:
    """With a read-only home, matplotlib would warn in every run, and index all fonts again."""
    if not os.access(os.path.expanduser("~"), os.W_OK):  # noqa: PTH111 - pathlib's twin raises without a home
        from volnet.machine import cache_folder

        os.environ.setdefault("MPLCONFIGDIR", str(cache_folder() / "matplotlib"))


def main() -> None:
    gc.set_threshold(20_000)  # at the usual 700, searching for cycles is a tenth of the time of imports
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or NumPy's idle threads spin, on the net's cores
    _house_matplotlib()
    signal.signal(signal.SIGTERM, _interrupt)
    atexit.register(gc.freeze)  # a last collection over PyTorch's objects would add half a second
    volnet(prog_name="volnet")
