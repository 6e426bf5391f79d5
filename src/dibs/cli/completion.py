"""`dibs completion`, which prints a shell's completion script."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and job ids.

    \b
    Examples:
      eval "$(dibs completion bash)"     # in ~/.bashrc
      eval "$(dibs completion zsh)"      # in ~/.zshrc, after compinit
      dibs completion fish | source      # in ~/.config/fish/config.fish
    """
    completer = get_completion_class(shell)
    assert completer is not None
    print(completer(context.find_root().command, {}, "dibs", "_DIBS_COMPLETE").source())
