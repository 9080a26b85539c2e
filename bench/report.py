"""Turns the entries of results.json into Markdown tables and an SVG chart."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from catalog import (
    PEER,
    PEER_CARD,
    PEER_COMMAND,
    PEER_DATE,
    PEER_FIGURES,
    PEER_PATCH,
    PEER_VERSION,
    PeerFigure,
)

Json = dict[str, Any]


@dataclass(frozen=True)
class Figure:
    """One speed out of one run."""

    entry: Json
    row: Json
    kind: str  # "decode" or "prefill"

    def __getitem__(self, key: str) -> Any:
        return self.row[f"{self.kind}_{key}"]

    @property
    def work(self) -> str:
        what = "decode" if self.kind == "decode" else f"prefill {self['tokens']:,}"
        return f"{what} at depth {self.row['depth']:,}" if self.row["depth"] else what

    @property
    def key(self) -> tuple[int, int]:
        """The prompt's tokens, or 0 for decode; and the depth."""
        return 0 if self.kind == "decode" else self["tokens"], self.row["depth"]

    @property
    def peer_on_same_file(self) -> float | None:
        theirs = self.entry.get("peer", {}).get("figures", [])
        return next((p["tok_s"] for p in theirs if (p["prefill"], p["depth"]) == self.key), None)

    @property
    def peer(self) -> PeerFigure | None:
        """From the catalog. A figure that the results hold is shown in its place."""
        if PEER_CARD not in re.split(r"\W+", self.entry["card"]):
            return None
        key = (self.entry["run"], *self.key)
        return next((p for p in PEER_FIGURES if (p.run, p.prefill, p.depth) == key), None)


def figures_of(entries: Iterable[Json]) -> Iterator[Figure]:
    for entry in (entry for entry in entries if "bench" in entry):
        rows = entry["bench"].get("results", [entry["bench"]])
        # Every row of a depth repeats its decode figure.
        by_depth = {row["depth"]: row for row in rows if "decode_tok_s" in row}
        yield from (Figure(entry, row, "decode") for row in by_depth.values())
        prompts = [Figure(entry, row, "prefill") for row in rows if "prefill_tok_s" in row]
        yield from sorted(prompts, key=lambda figure: figure["tokens"])


def speed(tok_s: float) -> str:
    return f"{tok_s:,.{0 if tok_s >= 100 else 1 if tok_s >= 5 else 2}f}"


# ---- Tables


def table(title: str, text_columns: int, rows: Sequence[dict[str, str]]) -> list[str]:
    """A block of Markdown, or none without rows. Columns after the text hold numbers."""
    if not rows:
        return []
    rule = ["---" if i < text_columns else "--:" for i in range(len(rows[0]))]
    lines = [list(rows[0]), rule, *(list(row.values()) for row in rows)]
    return [f"{title}\n\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in lines)]


def speed_row(f: Figure) -> dict[str, str]:
    return {
        "Model": f.entry["title"],
        "Work": f.work,
        "Routing": "trace" if f.entry["bench"]["routes"] == "file" else "uniform",
        "tok/s": f"**{speed(f['tok_s'])}**",
        "Range": f"{speed(f['slowest_tok_s'])} to {speed(f['fastest_tok_s'])}",
        "Floor": speed(f["floor_tok_s"]),
        "Of floor": f"{f['tok_s'] / f['floor_tok_s']:.0%}",
    }


def streamed_row(f: Figure) -> dict[str, str]:
    counts = [f["experts"][key] for key in ("device_hits", "ram_hits", "disk_reads")]
    shares = " / ".join(f"{count / max(sum(counts), 1):.0%}" for count in counts)
    return speed_row(f) | {"Found in VRAM / RAM / disk": shares}


def cycle_row(f: Figure) -> dict[str, str]:
    return {
        "Model": f.entry["title"],
        "Routing": speed_row(f)["Routing"],
        "Plain, tok/s": speed(f.row["plain_tok_s"]),
        "With no draft accepted": speed(f["tok_s"]),
        "A cycle, in plain steps": f"**{f.row['cycle_steps']:.2f}**",
    }


def peer_row(f: Figure, peer: PeerFigure, tok_s: float) -> dict[str, str]:
    return {
        "Model": f.entry["title"],
        "Work": f.work,
        f"{PEER}'s options": peer.how + (" †" if peer.patched else ""),
        "Sluice": speed(f["tok_s"]),
        PEER: speed(tok_s),
        "Ratio": f"{f['tok_s'] / tok_s:.2f}",
    }


def same_file_table(entry: Json) -> list[str]:
    peer = entry["peer"]
    rows = [
        {
            "Work": f.work,
            "Sluice": speed(f["tok_s"]),
            PEER: speed(theirs),
            "Ratio": f"{f['tok_s'] / theirs:.2f}",
        }
        for f in figures_of([entry])
        if (theirs := f.peer_on_same_file)
    ]
    method = (
        f"In tok/s. {PEER} is build {peer['build']}, and its figures are means, from\n`{peer['command']}`."
    )
    return table(f"### {entry['title']}: beside {PEER} on the same file\n\n{method}", 1, rows)


def format_table(entry: Json) -> list[str]:
    best = max(speeds["decode_gb_s"] for speeds in entry["formats"].values())
    rows = [
        {
            "Format": name,
            "Decode, GB/s": f"{speeds['decode_gb_s']:,.0f}",
            "Of the best": f"{speeds['decode_gb_s'] / best:.0%}",
            "Prefill, TFLOP/s": f"{speeds['prefill_tflop_s']:.0f}",
        }
        for name, speeds in entry["formats"].items()
    ]
    return table(f"### {entry['title']}", 1, rows)


def stage_rows(f: Figure) -> list[dict[str, str]]:
    stages = [stage for stage in f["stages"] if stage["seconds"] > 0]
    step_seconds = sum(stage["seconds"] for stage in stages)
    return [
        {
            "Stage": stage["name"],
            "ms a step": f"{1e3 * stage['seconds']:.3f}",
            "Share": f"{stage['seconds'] / step_seconds:.0%}",
            "GB/s": f"{stage['bytes'] / stage['seconds'] / 1e9:,.0f}",
            "Of memory": f"{stage['bytes'] / stage['seconds'] / 1e9 / f.entry['bench']['memory_gb_s']:.0%}",
            "TFLOP/s": f"{stage['flops'] / stage['seconds'] / 1e12:.1f}",
        }
        for stage in stages
    ]


def command_row(entry: Json) -> dict[str, str]:
    return {
        "Run": entry["run"],
        "Date": entry["time"].partition("T")[0],
        "Commands": "<br>".join(f"`{command}`" for command in entry["commands"]),
    }


def tables(entries: Sequence[Json], profiled_runs: Sequence[str]) -> str:
    blocks = []
    for card in dict.fromkeys(entry["card"] for entry in entries):
        own = [entry for entry in entries if entry["card"] == card]
        figures = list(figures_of(own))
        blocks.append(f"## {card}")
        cycles = [f for f in figures if f.kind == "decode" and "cycle_steps" in f.row]
        plain = [f for f in figures if f not in cycles]
        blocks += table("### Resident", 3, [speed_row(f) for f in plain if not f.entry["bench"]["streamed"]])
        blocks += table("### Streamed", 3, [streamed_row(f) for f in plain if f.entry["bench"]["streamed"]])
        blocks += table("### Drafts", 2, [cycle_row(f) for f in cycles])
        peer_title = (
            f"### Beside {PEER}\n\nIn tok/s. {PEER} {PEER_VERSION} was measured in a separate run, on an "
            f"{PEER_CARD} on {PEER_DATE}, with\n`{PEER_COMMAND}`.\n† It was {PEER_PATCH}."
        )
        apart = [f for f in figures if not f.peer_on_same_file]
        blocks += table(peer_title, 3, [peer_row(f, p, p.tok_s) for f in apart if (p := f.peer) and p.tok_s])
        for entry in own:
            blocks += same_file_table(entry) if "peer" in entry else []
            blocks += format_table(entry) if "formats" in entry else []
        for f in figures:
            if f.entry["run"] in profiled_runs and f"{f.kind}_stages" in f.row:
                blocks += table(f"### Stages: {f.entry['title']}, {f.work}", 1, stage_rows(f))
        blocks += table("### Commands", 3, [command_row(entry) for entry in own])
    return "\n\n".join(blocks)


# ---- The chart. It cannot know the page's theme, so it has no background, and only middle tones.

INK, OURS, THEIRS = "#737d89", "#2f81f7", "#9aa4af"
WIDTH, BARS_X, LONGEST_BAR, BAR_HEIGHT, ROW_HEIGHT = 800, 250, 430, 14, 42


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR_HEIGHT}" rx="2" fill="{colour}"/>'


def draw_pair(y: int, f: Figure, theirs: float | None, scale: float) -> Iterator[str]:
    ours, lower = f["tok_s"], y + BAR_HEIGHT + 2
    yield text(BARS_X - 10, y + 12, f.entry["title"], 'text-anchor="end" font-weight="600"')
    yield text(BARS_X - 10, lower + 12, f.work, 'text-anchor="end"')
    label = f"{speed(ours)} ({ours / theirs:.1f}×)" if theirs else speed(ours)
    yield box(BARS_X, y, ours * scale, OURS)
    yield text(BARS_X + ours * scale + 6, y + 12, label, f'fill="{OURS}" font-weight="600"')
    if theirs:
        yield box(BARS_X, lower, theirs * scale, THEIRS)
        yield text(BARS_X + theirs * scale + 6, lower + 12, speed(theirs))
    else:
        yield text(BARS_X, lower + 12, "not measured")


def chart(entries: Sequence[Json]) -> str:
    pairs = [(f, f.peer_on_same_file or peer.tok_s) for f in figures_of(entries) if (peer := f.peer)]
    if not pairs:
        raise ValueError(f"no run that {PEER} has figures for was measured on an {PEER_CARD}")
    card = pairs[0][0].entry["card"]  # of several variants, the first
    pairs = [pair for pair in pairs if pair[0].entry["card"] == card]

    parts = [box(BARS_X, 8, BAR_HEIGHT, OURS), text(BARS_X + 20, 20, "Sluice")]
    parts += [box(BARS_X + 90, 8, BAR_HEIGHT, THEIRS), text(BARS_X + 110, 20, PEER)]
    y = 36
    for kind in ("decode", "prefill"):
        panel = [(f, theirs) for f, theirs in pairs if f.kind == kind]
        if not panel:
            continue
        scale = LONGEST_BAR / max(max(f["tok_s"], theirs or 0) for f, theirs in panel)
        parts.append(
            text(BARS_X, y + 16, f"{kind.title()}, tokens a second", 'font-size="15" font-weight="600"')
        )
        y += 28
        for f, theirs in panel:
            parts += draw_pair(y, f, theirs, scale)
            y += ROW_HEIGHT
    note = f"One {card}. Random weights in the published tensor tables, uniform routing, no speculation."
    parts.append(text(WIDTH / 2, y + 12, note, 'text-anchor="middle" font-size="12"'))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {y + 24}" role="img" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}">'
    )
    return "\n".join([opening, f"<title>The speed of Sluice and {PEER}</title>", *parts, "</svg>\n"])
