"""The time of each operation at the usual size, beside its peers."""

import matplotlib.pyplot as plt

from bench.measurements import OPERATIONS, USUAL, show, tools_of

# The background is clear, and each of these shows on both white and near-black.
_INK, _OURS, _PEER = "#777f89", "#2f81f7", "#99a1ab"
_STYLE = {
    "font.size": 10,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "text.color": _INK,
    "ytick.color": _INK,
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "smolpack",  # the same figures give the same file
}
_CAPTION = "Time at the usual size: shorter is better. Each operation has its own scale."
_TITLES = {"checkpoint": "checkpoint of a 4 KiB edit", "fork": "8 forks"}
_ABOUT_BYTES = ("update", "checkpoint")


def draw(results, path):
    with plt.rc_context(_STYLE):
        figure, panels = plt.subplots(4, 2, figsize=(8.4, 5), layout="constrained")
        figure.get_layout_engine().set(hspace=0.08, wspace=0.04)
        panel_bars = {
            operation: [results[operation, USUAL, tool] for tool in tools_of(results, operation)]
            for operation in OPERATIONS
        }
        rows = max(1, *map(len, panel_bars.values()))
        for panel, (operation, bars) in zip(panels.T.flat, panel_bars.items(), strict=True):
            _draw_panel(panel, operation, bars, rows)
        figure.supxlabel(_CAPTION, size=10)
        figure.savefig(path, transparent=True, metadata={"Date": None})
        plt.close(figure)


def _draw_panel(panel, operation, bars, rows):
    drawn = panel.barh(
        [each.tool for each in bars],
        [each.seconds for each in bars],
        color=[_OURS if each.tool.startswith("smolpack") else _PEER for each in bars],
        height=0.7,
    )
    panel.bar_label(drawn, [_label(each) for each in bars], padding=4)
    longest = max((each.seconds for each in bars), default=1)
    room_for_labels = 2.1 if operation in _ABOUT_BYTES else 1.4
    panel.set(xlim=(0, longest * room_for_labels), ylim=(rows - 0.5, -0.5), xticks=[])
    panel.set_title(_TITLES.get(operation, operation), loc="left", weight="bold", size=11)
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)


def _label(bar):
    time = show("seconds", bar.seconds)
    return f"{time}, {show('bytes', bar.bytes)}" if bar.operation in _ABOUT_BYTES else time
