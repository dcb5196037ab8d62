"""matplotlib, which is optional, without its global state or a screen."""

from pathlib import Path
from typing import Any


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError(
            "--plot needs matplotlib, which voxconv's extra `plot` installs."
        ) from None
    return Figure((width, height), layout="constrained")


def check_plot_path(path: Path) -> None:
    """Finds before any long work what would fail after it."""
    formats = new_figure(1, 1).canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot must end in one of {', '.join(formats)}, but is {str(path)!r}.")
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"--plot must be a file in a folder that exists, but is {str(path)!r}.")
