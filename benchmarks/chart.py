"""Seconds a round as bars, in SVG."""

WIDTH, LABELS, LONGEST_BAR, LINE = 720, 200, 440, 22
TITLES = {"w1": "w1: many small sites", "w2": "w2: few CNN sites", "w4": "w4: a wider CNN"}


def draw(seconds):
    """`seconds` holds, for each workload, each contestant's time."""
    shapes, y = [], 0
    for workload, times in seconds.items():
        y += 1.5 * LINE
        title = f"{TITLES[workload]}, seconds a round"
        shapes.append(f'<text x="10" y="{y}" font-weight="bold">{title}</text>')
        for name, time in sorted(times.items(), key=lambda item: item[1]):
            y += LINE
            length = round(LONGEST_BAR * time / max(times.values()))
            colour = "#d9622b" if name.startswith("Potluck") else "#8c96a0"
            shapes += [
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{name}</text>',
                f'<rect x="{LABELS}" y="{y - 13}" width="{length}" height="16" fill="{colour}"/>',
                f'<text x="{LABELS + length + 6}" y="{y}">{time:.3f}</text>',
            ]
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + LINE}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([start, *shapes, "</svg>\n"])
