"""Markdown tables of `results`, which are measurements by key. Rows with none are left out."""

from bench.measurements import (
    NINE_P,
    OPERATIONS,
    TENFOLD,
    USUAL,
    VOLUME_OPERATIONS,
    WORKSPACE,
    show,
    tools_of,
)
from bench.targets import ROWS

_QUANTITIES = ("seconds", "bytes", "peak_memory")


def comparison(results):
    rows = []
    for operation in OPERATIONS:
        for position, tool in enumerate(tools_of(results, operation)):
            found = [results.get((operation, size, tool)) for size in (USUAL, TENFOLD)]
            cells = [
                show(name, getattr(each, name, None)) for each in found for name in _QUANTITIES
            ]
            rows.append(["" if position else f"**{operation}**", tool, *cells])
    headings = ["Time", "Bytes", "Memory"]
    return _table(["", "", *headings, *(f"{each} at 10x" for each in headings)], rows, labels=2)


def targets(results):
    rows = [
        [
            row.what,
            show(row.quantity, ours),
            f"{row.beside[0]}: {show(row.quantity, peer)}" if row.beside else "",
            _ratio(ours, peer) if row.beside else "",
            *(_verdict(bound, row.quantity, ours, peer) for bound in (row.target, row.goal)),
        ]
        for row, ours, peer in _measured_rows(results)
    ]
    return _table(["", "smolpack", "Beside", "Ratio", "Target", "Goal"], rows)


def misses_a_target(results):
    return any(
        row.target and not row.target.is_met(ours, peer)
        for row, ours, peer in _measured_rows(results)
    )


def network(results):
    rows = []
    for direction in ("download", "upload"):
        if ours := results.get((direction, USUAL, "smolpack")):
            peer = results[direction, USUAL, "QEMU"]
            speeds = (show("speed", each.speed) for each in (ours, peer))
            rows.append([direction.title(), *speeds, f"{ours.speed / peer.speed:.0%}"])
    return _table(["", "Filtered", "QEMU alone", "Kept"], rows, labels=1)


def volumes(results):
    rows = []
    for operation in VOLUME_OPERATIONS:
        found = [results.get((operation, USUAL, tool)) for tool in ("smolpack", NINE_P, WORKSPACE)]
        if all(found):
            quantity = "speed" if found[0].bytes else "seconds"
            rows.append([operation, *(show(quantity, getattr(each, quantity)) for each in found)])
    return _table(["", "A volume", "With `:9p`", "`/workspace`"], rows, labels=1)


def _measured_rows(results):
    for row in ROWS:
        ours = row.ours.value(results, row.quantity)
        peer = row.beside and row.beside[1].value(results, row.quantity)
        if ours is not None and (peer or not row.beside):
            yield row, ours, peer


def _ratio(ours, peer):
    if ours > peer / 2:
        return f"{ours / peer:.2f}x"
    times = peer / ours
    return f"{times:.{1 if times < 100 else 0}f}x less"


def _verdict(bound, quantity, ours, peer):
    if bound is None:
        return ""
    return f"{bound.describe(quantity)}: {'met' if bound.is_met(ours, peer) else '**missed**'}"


def _table(headings, rows, labels=None):
    """Padded, for a terminal. The columns after the first `labels` are numbers."""
    if not rows:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(headings, *rows, strict=True)]
    are_numbers = [labels is not None and at >= labels for at in range(len(widths))]
    columns = list(zip(widths, are_numbers, strict=True))
    rule = ["-" * (width - 1) + (":" if is_number else "-") for width, is_number in columns]

    def line(cells):
        padded = (
            cell.rjust(width) if is_number else cell.ljust(width)
            for cell, (width, is_number) in zip(cells, columns, strict=True)
        )
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [headings, rule, *rows]))
