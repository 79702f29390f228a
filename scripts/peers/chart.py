"""Draws the peer table as bars, one panel for each model and workload."""

from html import escape

# For each panel's caption and each server: tokens a second, or None if it was stopped.
Table = dict[str, dict[str, float | None]]

PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW, COLUMNS = 410, 160, 185, 22, 2
OWN_COLOUR, PEER_COLOUR = "#0b62d6", "#9aa4b1"


def cell(rate: float | None) -> str:
    return "stopped" if rate is None else f"{rate:,.0f}"


def panel(caption: str, rates: dict[str, float | None]) -> str:
    best = max(rate or 0 for rate in rates.values())
    parts = [f'<text x="14" y="{ROW}" font-weight="600">{escape(caption)}, tokens/s</text>']
    for index, (server, rate) in enumerate(rates.items()):
        y = (index + 2) * ROW
        width = BAR_WIDTH * rate / best if rate else 0
        colour = OWN_COLOUR if server.startswith("flowrig") else PEER_COLOUR
        parts += [
            f'<text x="{LABEL_WIDTH - 8}" y="{y}" text-anchor="end">{escape(server)}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"/>',
            f'<text x="{LABEL_WIDTH + width + 6:.1f}" y="{y}">{cell(rate)}</text>',
        ]
    return "\n".join(parts)


def svg(table: Table) -> str:
    panel_height = (max(map(len, table.values())) + 2) * ROW
    width, height = COLUMNS * PANEL_WIDTH, -(-len(table) // COLUMNS) * panel_height
    style = 'font-family="system-ui, sans-serif" font-size="13" fill="#1f2328"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {style}>']
    parts.append('<rect width="100%" height="100%" rx="6" fill="#fff"/>')
    for index, (caption, rates) in enumerate(table.items()):
        place = f"translate({index % COLUMNS * PANEL_WIDTH} {index // COLUMNS * panel_height})"
        parts += [f'<g transform="{place}">', panel(caption, rates), "</g>"]
    return "\n".join([*parts, "</svg>\n"])
