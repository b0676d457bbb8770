"""What the command says on standard error."""

import sys

from tqdm import tqdm


def say(message: str) -> None:
    """As one line, above the progress bar if there is one."""
    tqdm.write(f"jax-ops: {' '.join(message.splitlines())}", sys.stderr)
