"""Draws the peer table as bars, one panel for each workload."""

from html import escape

# For each server and workload: tokens a second, or None if it was stopped.
Table = dict[str, dict[str, float | None]]

CAPTIONS = {
    "batch": "batch: 32 clients, total tokens/s",
    "prefix": "prefix: 2,048 shared tokens, total tokens/s",
    "long": "long: prompts of 4,096, total tokens/s",
    "single": "single: one stream, output tokens/s",
}
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW, COLUMNS = 410, 160, 185, 22, 2
OWN_COLOUR, PEER_COLOUR = "#0b62d6", "#9aa4b1"


def cell(rate: float | None) -> str:
    return "stopped" if rate is None else f"{rate:,.0f}"


def panel(table: Table, workload: str) -> str:
    best = max(rates[workload] or 0 for rates in table.values())
    parts = [f'<text x="14" y="{ROW}" font-weight="600">{CAPTIONS[workload]}</text>']
    for index, (server, rates) in enumerate(table.items()):
        rate, y = rates[workload], (index + 2) * ROW
        width, colour = BAR_WIDTH * rate / best if rate else 0, PEER_COLOUR if index else OWN_COLOUR
        parts += [
            f'<text x="{LABEL_WIDTH - 8}" y="{y}" text-anchor="end">{escape(server)}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"/>',
            f'<text x="{LABEL_WIDTH + width + 6:.1f}" y="{y}">{cell(rate)}</text>',
        ]
    return "\n".join(parts)


def svg(table: Table, workloads: list[str]) -> str:
    panel_height = (len(table) + 2) * ROW
    width, height = COLUMNS * PANEL_WIDTH, -(-len(workloads) // COLUMNS) * panel_height
    style = 'font-family="system-ui, sans-serif" font-size="13" fill="#1f2328"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {style}>']
    parts.append('<rect width="100%" height="100%" rx="6" fill="#fff"/>')
    for index, workload in enumerate(workloads):
        place = f"translate({index % COLUMNS * PANEL_WIDTH} {index // COLUMNS * panel_height})"
        parts += [f'<g transform="{place}">', panel(table, workload), "</g>"]
    return "\n".join([*parts, "</svg>\n"])
