"""Draws what `cpu_vs_llama_cpp.py --save` measured: cpu_chart.py RESULTS.json CHART.svg"""

import json
import sys
from pathlib import Path
from typing import Any

PANEL, LABEL, LONGEST, BAR = 400, 70, 240, 14
OURS, PEER = "#2a6fdb", "#a0a6ad"


def text(x: float, y: float, words: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{words}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'


def panel(left: int, top: int, case: str, rows: dict[str, Any]) -> list[str]:
    scale = LONGEST / max(max(row["ours"], row["peer"]) for row in rows.values())
    parts = [text(left, top, f"{case} tokens, tok/s", "bold")]
    for index, (label, row) in enumerate(rows.items()):
        y = top + 12 + index * (2 * BAR + 10)
        parts.append(text(left, y + BAR + 3, label))
        ratio = f" ({row['ours'] / row['peer']:.1f}×)"
        for at, rate, colour, more in (
            (y, row["ours"], OURS, ratio),
            (y + BAR, row["peer"], PEER, ""),
        ):
            parts.append(bar(left + LABEL, at, rate * scale, colour))
            parts.append(text(left + LABEL + rate * scale + 5, at + 10, f"{rate:.1f}{more}"))
    return parts


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())
    cases = list(next(iter(results.values()))["tok_s"])
    tall = 40 + len(results) * (2 * BAR + 10)
    parts = [bar(16, 12, BAR, OURS), text(36, 22, "PD-Engine")]
    parts += [bar(126, 12, BAR, PEER), text(146, 22, "llama.cpp")]
    for index, case in enumerate(cases):
        rows = {label: result["tok_s"][case] for label, result in results.items()}
        parts += panel(16 + index % 2 * PANEL, 56 + index // 2 * tall, case, rows)
    size = f'width="{2 * PANEL + 24}" height="{40 + (len(cases) + 1) // 2 * tall}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    lines = [head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]
    Path(sys.argv[2]).write_text("\n".join(lines), "utf-8")


if __name__ == "__main__":
    main()
