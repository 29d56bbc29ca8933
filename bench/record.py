"""The figures in the docs. They are kept as JSON, so that one benchmark can renew its own."""

import re

import msgspec

from bench import PROJECT, tables
from bench.measurements import Measurement

PAGE = PROJECT / "docs/benchmarks.md"
FIGURES = PROJECT / "bench/recorded.json"
CHART = PAGE.with_suffix(".svg")


class Record(msgspec.Struct, frozen=True):
    host: str
    benchmarks: dict[str, list[Measurement]]

    @property
    def results(self):
        return {each.key: each for group in self.benchmarks.values() for each in group}

    def renewed_by(self, newer):
        """The page names one host, so the figures of another are dropped."""
        kept = self.benchmarks if self.host == newer.host else {}
        return Record(newer.host, kept | newer.benchmarks)

    def sections(self):
        return {
            "host": self.host,
            "comparison": tables.comparison(self.results),
            "targets": tables.targets(self.results),
            "network": tables.network(self.results),
        }


def read():
    if not FIGURES.exists():
        return Record("", {})
    return msgspec.json.decode(FIGURES.read_bytes(), type=Record)


def write(record):
    from bench import chart  # only this needs matplotlib

    FIGURES.write_bytes(msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n")
    PAGE.write_text(filled(PAGE.read_text(), record))
    chart.draw(record.results, CHART)


def filled(page, record):
    picture = f"![The time of each operation, as in the table below]({CHART.name})"
    for name, text in (record.sections() | {"chart": picture}).items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        match = re.search(f"{opening}(.*){closing}", page, re.S)
        if not match:
            raise ValueError(f"the page lacks {opening} and {closing}")
        page = f"{page[: match.start(1)]}\n\n{text}\n\n{page[match.end(1) :]}"
    return page
