"""A picture of a small circuit, as SVG."""

from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from pc_core.circuits.nodes import Gaussian, Node, Outer, Product, Sum, Table, in_order

MAX_NODES = 300
_ACROSS, _DOWN, _RADIUS, _BOX = 116, 84, 15, 104
_SYMBOLS = {Sum: "+", Product: "\N{MULTIPLICATION SIGN}", Outer: "\N{CIRCLED TIMES}"}
_LEAF_NAMES = {
    "table": "categorical",
    "spline": "spline",
    "polynomial": "polynomial",
    "determinantal": "DPP",
}
_FILLS = {Sum: "#cfe8ff", Product: "#ffe3c2", Outer: "#ffe3c2"}


def to_svg(root: Node) -> str:
    """Draw each node once, with the leaves at the bottom; a scalar sum's edges show its weights."""
    nodes = in_order(root)
    if len(nodes) > MAX_NODES:
        raise ValueError(f"{len(nodes):,} nodes are too many to draw; the limit is {MAX_NODES}")
    places = _places(nodes)
    width, height = (max(axis) + _ACROSS / 2 for axis in zip(*places.values(), strict=True))
    svg = Element(
        "svg", xmlns="http://www.w3.org/2000/svg", width=f"{width:g}", height=f"{height:g}"
    )
    svg.set("style", "font: 12px sans-serif; text-anchor: middle; background: white")

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        SubElement(
            svg, tag, {k.replace("_", "-"): str(v) for k, v in attributes.items()}
        ).text = text

    edges = [
        (node, i, *places[node], *places[c]) for node in nodes for i, c in enumerate(node.children)
    ]
    for _, _, x1, y1, x2, y2 in edges:
        add("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke="#888")
    for node, i, x1, y1, x2, y2 in edges:
        if isinstance(node, Sum) and node.arrays["weights"].size == len(node.children):
            weight = f"{node.arrays['weights'][0, i]:.3g}"
            x, y = (x1 + x2) / 2, (y1 + y2) / 2
            add("text", weight, x=x, y=y, stroke="white", stroke_width=4)  # clears the line
            add("text", weight, x=x, y=y)
    for node, (x, y) in places.items():
        if node.children:
            add("circle", cx=x, cy=y, r=_RADIUS, fill=_FILLS[type(node)], stroke="#333")
            add("text", _SYMBOLS[type(node)], x=x, y=y + 6, font_size=18)
            if node.width > 1:
                add("text", str(node.width), x=x + 2 * _RADIUS, y=y + 4, fill="#555")
        else:
            box = {"x": x - _BOX / 2, "y": y - 19, "width": _BOX, "height": 38, "rx": 6}
            add("rect", None, **box, fill="#e3f3dc", stroke="#333")
            for line, text in enumerate(_label(node)):
                add("text", text, x=x, y=y - 3 + 15 * line)
    return tostring(svg, encoding="unicode")


def _places(nodes: list[Node]) -> dict[Node, tuple[float, float]]:
    """Put leaves in the order met, and each other node above the middle of its children."""
    levels: dict[int, list[Node]] = defaultdict(list)
    heights: dict[Node, int] = {}
    for node in nodes:
        heights[node] = 1 + max((heights[child] for child in node.children), default=-1)
        levels[heights[node]].append(node)
    places: dict[Node, tuple[float, float]] = {}
    for height in range(len(levels)):
        wanted = {
            node: float(np.mean([places[child][0] for child in node.children] or 0))
            for node in levels[height]
        }
        least = _ACROSS / 2
        for node in sorted(wanted, key=wanted.__getitem__):
            places[node] = max(wanted[node], least), (len(levels) - height - 0.6) * _DOWN
            least = places[node][0] + (_ACROSS / 2 if height else _ACROSS)
    return places


def _label(leaf: Node) -> tuple[str, str]:
    names = [f"X{variable}" for variable in leaf.variables]
    name = ", ".join(names) if len(names) < 4 else f"{len(names)} variables"
    kind = _LEAF_NAMES.get(leaf.kind, "Gaussian")
    if leaf.width > 1:
        return name, f"{leaf.width} {kind}s"
    if isinstance(leaf, Gaussian):
        mean, std = leaf.arrays["mean"][0], np.exp(leaf.arrays["log_std"][0])
        return name, f"N({mean:.3g}, {std:.3g}\N{SUPERSCRIPT TWO})"
    if isinstance(leaf, Table):
        values = leaf.arrays["values"][0]
        if np.count_nonzero(values) == 1 and values.max() == 1:
            return name, f"= {values.argmax()}"
        if len(values) == 2 and values.min() >= 0 and np.isclose(values.sum(), 1):
            return name, f"Bernoulli({values[1]:.2g})"
    return name, kind
