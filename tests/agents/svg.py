"""Turns the asciicast on standard input into an animated SVG: svg.py CAPTION.

Each frame is a screen of the recording. The image's build is left out, and so are screens that differ by
no more than a spinner or a timer. The rest follow each other at a pace for reading.
"""

import itertools
import json
import re
import sys
from xml.sax.saxutils import escape

from terminal import Screen

CELL_WIDTH, CELL_HEIGHT, MARGIN = 8.4, 18, 14
FOREGROUND, BACKGROUND, GREY = "d8dee9", "14161b", "8b929e"
COLOURS = {"red": "f07178", "green": "8fd18a", "brown": "e5c07b", "blue": "73a7f5", "cyan": "6cc7d4"}
# In seconds. A screen that is replaced sooner was only half drawn.
SETTLED, SHORTEST, LONGEST, LAST = 0.3, 0.7, 2.5, 6
SPINNER = re.compile(r"^.*(…|esc to interrupt).*$|\b\d+[ms]\b|[^\w\s]", re.MULTILINE)


def colour(name, default):
    return name if re.fullmatch("[0-9a-f]{6}", name) else COLOURS.get(name.removeprefix("bright"), default)


def style(cell):
    colours = colour(cell.fg, FOREGROUND), colour(cell.bg, BACKGROUND)
    return *(reversed(colours) if cell.reverse else colours), cell.bold


def draw_line(cells):
    parts, column = [], 0
    for (fore, back, is_bold), run in itertools.groupby(cells, style):
        characters = [cell.data for cell in run]
        if back != BACKGROUND:
            box = f'x="{column * CELL_WIDTH:g}" y="-13" width="{len(characters) * CELL_WIDTH:g}"'
            parts.append(f'<rect {box} height="{CELL_HEIGHT}" fill="#{back}"/>')
        for words in re.finditer(r"\S+( \S+)*", "".join(it[:1] or " " for it in characters)):
            place = (
                f'x="{(column + words.start()) * CELL_WIDTH:g}" textLength="{len(words[0]) * CELL_WIDTH:g}"'
            )
            weight = ' font-weight="bold"' if is_bold else ""
            parts.append(f'<text {place} fill="#{fore}"{weight}>{escape(words[0])}</text>')
        column += len(characters)
    return "".join(parts)


def frames(header, events):
    """Returns each frame's lines, with the seconds for which it is shown."""
    screen, found = Screen(header["width"], header["height"]), []
    # The agent is the first to set a mode of the terminal.
    events = itertools.dropwhile(lambda event: "\x1b[?2004h" not in event[2], events)
    events = [[-LONGEST, "o", f"$ {header['command']}\r\n"], *events, [float("inf"), "o", ""]]
    for (time, _, text), (next_time, _, _) in itertools.pairwise(events):
        screen.feed(text)
        words = SPINNER.sub("", screen.text()).split()
        if next_time - time < SETTLED or not words:
            continue
        lines = [draw_line(screen.buffer[y][x] for x in range(screen.columns)) for y in range(screen.lines)]
        if not found or words != found[-1][0]:
            found.append([words, lines, 0])
        found[-1][2] += next_time - time
    shown = [(lines, min(max(seconds, SHORTEST), LONGEST)) for _, lines, seconds in found]
    return [*shown[:-1], (shown[-1][0], LAST)]


def main():
    header, *events = map(json.loads, sys.stdin)
    film = frames(header, events)
    width, height = header["width"] * CELL_WIDTH + 2 * MARGIN, (header["height"] + 2) * CELL_HEIGHT + MARGIN
    *starts, total = itertools.accumulate((seconds for _, seconds in film), initial=0)
    moves = (
        f"{100 * at / total:.1f}%{{transform:translateY({-n * height}px)}}" for n, at in enumerate(starts)
    )
    names = {line: f"l{n}" for n, line in enumerate(dict.fromkeys(it for lines, _ in film for it in lines))}
    caption = escape(sys.argv[1])
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:g} {height}" width="{width:g}">')
    print(f"<title>{caption}</title>")
    print("<style>text{font:14px Menlo,Consolas,'DejaVu Sans Mono',monospace}")
    print("[font-weight]{font-weight:bold}")
    print(
        f"#film{{animation:play {total:.1f}s step-end infinite}}@keyframes play{{{''.join(moves)}}}</style>"
    )
    print(f'<rect width="100%" height="100%" rx="8" fill="#{BACKGROUND}"/>')
    print(
        "<defs>", *(f'<g id="{name}">{line}</g>' for line, name in names.items() if line), "</defs>", sep="\n"
    )
    print('<g id="film">')
    for n, (lines, _) in enumerate(film):
        uses = (f'<use href="#{names[it]}" y="{y * CELL_HEIGHT}"/>' for y, it in enumerate(lines) if it)
        print(f'<g transform="translate({MARGIN} {n * height + 2 * MARGIN})">{"".join(uses)}</g>')
    corner = f'x="{width - MARGIN:g}" y="{height - 10}" text-anchor="end"'
    print(f'</g><text {corner} fill="#{GREY}">{caption}</text>')
    print("</svg>")


main()
