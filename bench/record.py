"""The figures in the docs. They are kept as JSON, so that one benchmark can renew its own."""

import re
import statistics

import msgspec

from bench import PROJECT, tables
from bench.measurements import Measurement

PAGE = PROJECT / "docs/benchmarks.md"
FIGURES = PROJECT / "bench/recorded.json"
CHART = PAGE.with_suffix(".svg")


class Record(msgspec.Struct, frozen=True):
    host: str
    benchmarks: dict[str, list[Measurement]]
    other_hosts: dict[str, str] = {}  # for each benchmark that last ran somewhere else

    @property
    def results(self):
        return {each.key: each for group in self.benchmarks.values() for each in group}

    def renewed_by(self, newer):
        """Every ratio is within one benchmark, so each may have its own host."""
        benchmarks = self.benchmarks | newer.benchmarks
        hosts = {name: self.other_hosts.get(name, self.host) for name in self.benchmarks}
        hosts |= dict.fromkeys(newer.benchmarks, newer.host)
        usual = statistics.mode(hosts.values())
        return Record(
            usual, benchmarks, {name: each for name, each in hosts.items() if each != usual}
        )

    def sections(self):
        by_host = {}
        for name, host in self.other_hosts.items():
            by_host.setdefault(host, []).append(f"`{name}`")
        others = [
            f"{', '.join(names)} ran on another host. {host}" for host, names in by_host.items()
        ]
        return {
            "host": "\n\n".join([self.host, *others]),
            "comparison": tables.comparison(self.results),
            "targets": tables.targets(self.results),
            "network": tables.network(self.results),
            "volumes": tables.volumes(self.results),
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
