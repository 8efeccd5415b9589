"""What every figure shares: colours, cells, and the way from matplotlib to a small PNG."""

import base64
import functools
import html
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

import matplotlib
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from PIL import Image

P = ParamSpec("P")

# Okabe and Ito's palette, made for colour-blind readers. A request's letter is the second cue.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#8C7A00")
ALERT = "#C43E00"  # never a request's colour
INK, GREY, FAINT = "#1F2933", "#66727F", "#CBD2D9"

DPI, SCREEN_DPI = 135, 90
RC: Any = {
    "font.family": "DejaVu Sans",
    "font.size": 9.5,
    "text.parse_math": False,  # a prompt's "$x$" is text
    "text.usetex": False,
    "text.color": INK,
    "figure.facecolor": "white",
    "axes.facecolor": "white",
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "legend.frameon": False,
    "hatch.linewidth": 0.6,
}


@dataclass(frozen=True, repr=False)
class Picture:
    """A finished figure. A notebook shows it; `png` is the file, and `alt` says it in words."""

    png: bytes
    alt: str
    width: int  # on screen, in CSS pixels

    def __repr__(self) -> str:
        return self.alt

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data = {"image/png": base64.b64encode(self.png).decode(), "text/plain": self.alt}
        return data, {"image/png": {"alt": self.alt, "width": self.width}}

    def to_html(self) -> str:
        return (
            f'<img alt="{html.escape(self.alt)}" style="width:{self.width}px;max-width:100%" '
            f'src="data:image/png;base64,{base64.b64encode(self.png).decode()}">'
        )


def picture(draw: Callable[P, tuple[Figure, str]]) -> Callable[P, Picture]:
    """Decorate a function that returns a figure and its alt text. It draws in the book's style."""

    @functools.wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> Picture:
        raw, small = io.BytesIO(), io.BytesIO()
        with matplotlib.rc_context(RC), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # a model can write any script
            figure, alt = draw(*args, **kwargs)
            if not alt.strip():
                raise ValueError("a picture needs alt text")
            figure.savefig(raw, format="png", dpi=DPI, pil_kwargs={"compress_level": 0})
        image = Image.open(raw).convert("RGB")
        _with_palette(image).save(small, format="png")
        return Picture(small.getvalue(), alt, image.width * SCREEN_DPI // DPI)

    return render


def _with_palette(image: Image.Image) -> Image.Image:
    """A third of the size. The fast method averages near colours, so white is put back."""
    small = image.quantize(128, Image.Quantize.FASTOCTREE)
    small.putpalette([255 if value >= 250 else value for value in small.getpalette() or []])
    return small


def subplots(width: float, height: float, *grid: int, **options: Any) -> tuple[Figure, Any]:
    """Like pyplot's, in inches, but with no global figure for a notebook to show twice."""
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(*grid, **options)


def colour(name: str) -> str:
    """The colour of request A, B, C and so on."""
    return COLOURS[(ord(name[0]) - ord("A")) % len(COLOURS)]


def look(kind: str, base: str = GREY) -> dict[str, Any]:
    """How a cell is filled. The kinds differ in lightness or pattern, never in hue alone."""
    light = tuple(0.27 * channel + 0.73 for channel in to_rgb(base))
    looks: dict[str, dict[str, Any]] = {
        "solid": {"facecolor": base, "edgecolor": base},  # happening now
        "light": {"facecolor": light, "edgecolor": light},  # done
        "outline": {"facecolor": "white", "edgecolor": base},  # still to come
        "hatched": {"facecolor": "white", "edgecolor": FAINT, "hatch": "/////"},  # idle or wasted
        "empty": {"facecolor": "white", "edgecolor": FAINT},
        "alert": {"facecolor": "white", "edgecolor": ALERT, "linewidth": 2},
    }
    return {"linewidth": 0.9} | looks[kind]


def cell(
    ax: Any,
    x: float,
    y: float,
    text: object = "",
    kind: str = "light",
    base: str = GREY,
    width: float = 1,
    size: float = 8.5,
) -> None:
    """A box one unit high, whose first unit is centred on (x, y), with text in its middle."""
    gap = 0.05
    corner = (x - 0.5 + gap, y - 0.42)
    ax.add_artist(Rectangle(corner, width - 2 * gap, 0.84, **look(kind, base), in_layout=False))
    if text != "":
        red, green, blue = to_rgb(base)
        on_dark = kind == "solid" and 0.3 * red + 0.6 * green + 0.1 * blue < 0.55
        ink = "white" if on_dark else ALERT if kind == "alert" else INK
        weight = "bold" if kind in ("solid", "alert") else "normal"
        font = {"color": ink, "size": size, "weight": weight, "in_layout": False}
        ax.text(x + (width - 1) / 2, y, str(text), ha="center", va="center_baseline", **font)


def grid_axes(ax: Any, columns: int, rows: list[str], xlabel: str, ylabel: str = "") -> None:
    """Set up axes for cells at (column, row), with row 0 at the top."""
    ax.set(xlim=(-0.6, columns - 0.4), ylim=(len(rows) - 0.45, -0.55), xlabel=xlabel, ylabel=ylabel)
    ax.set_xticks(range(0, columns, -(-columns // 32) or 1))
    ax.set_yticks(range(len(rows)), rows, color=INK)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def legend(figure: Figure, **labels: str) -> None:
    """A key under the figure: `legend(figure, solid="in this plan", light="computed")`."""
    handles = [Patch(label=label, **look(kind)) for kind, label in labels.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), fontsize=8.5)
