"""Draws docs/speed.svg from the tables of one stream in docs/results.md, so that the two cannot drift apart."""

from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
MODELS = ("360M Q4_0", "1.7B Q4_K_M")
COLOURS = {"Outrider": "#0969da", "llama.cpp": "#d4761a", "speculation off": "#8c959f"}
PANEL, LEFT, LONGEST, BAR, GROUP, TOP = 400, 75, 270, 14, 56, 60


def table_of(model):
    """The workloads, and each side's tokens a second."""
    lines = (DOCS / "results.md").read_text().partition(f"| {model}, decode tokens/s")[2].splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2 : 2 + len(COLOURS)]]
    return lines[0].replace("|", " ").split(), {name: list(map(float, speeds)) for name, *speeds in rows}


def panel(model, x):
    workloads, speeds = table_of(model)
    scale = LONGEST / max(map(max, speeds.values()))
    yield f'<text x="{x + LEFT}" y="48" font-weight="bold">SmolLM2-{model}, tokens/s</text>'
    for group, workload in enumerate(workloads):
        yield f'<text x="{x + LEFT - 8}" y="{TOP + group * GROUP + 25}" text-anchor="end">{workload}</text>'
        for place, (name, colour) in enumerate(COLOURS.items()):
            y, speed = TOP + group * GROUP + place * BAR, speeds[name][group]
            yield f'<rect x="{x + LEFT}" y="{y}" width="{speed * scale:.0f}" height="{BAR - 2}" fill="{colour}"/>'
            yield f'<text x="{x + LEFT + speed * scale + 4:.0f}" y="{y + 10}">{speed:.0f}</text>'


def picture():
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for place, (name, colour) in enumerate(COLOURS.items()):
        parts.append(f'<rect x="{LEFT + 110 * place}" y="10" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{LEFT + 110 * place + 17}" y="20">{name}</text>')
    parts += [part for place, model in enumerate(MODELS) for part in panel(model, place * PANEL)]
    size = f'width="{PANEL * len(MODELS)}" height="{TOP + 4 * GROUP}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>", ""])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(picture())
