"""Runs `fnllm report`, and reads its page back as a tree."""

import html.parser
import json
import re
from xml.etree import ElementTree

from fnllm import cli


class _Parser(html.parser.HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = ElementTree.TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag == "meta":
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def parse(page):
    parser = _Parser()
    parser.feed(page)
    return parser.tree.close()


def report(trace, folder):
    """The page, and the events for Perfetto."""
    page, events = folder / "page.html", folder / "events.json"
    assert cli.main(["report", str(trace), "--output", str(page), "--perfetto", str(events)]) == 0
    return parse(page.read_bytes().decode()), json.loads(events.read_bytes())["traceEvents"]


def part(page, id):
    return page.find(f".//*[@id='{id}']")


def text(element):
    return " ".join("".join(element.itertext()).split())


def figures(element):
    return {text(k): text(v) for k, v in zip(element.iter("dt"), element.iter("dd"), strict=True)}


def rows(element):
    """A table's rows by their first cells, each with its cells by their headings."""
    headings, *body = ([text(cell) for cell in row] for row in element.iter("tr"))
    return {row[0]: dict(zip(headings, row, strict=True)) for row in body}


def number(shown):
    return int(shown.replace(",", ""))


def seconds(shown):
    value, unit = shown.split()
    return float(value.replace(",", "")) / {"s": 1, "ms": 1000}[unit]


def share(percentage):
    return float(percentage.removesuffix("%")) / 100


def peak(figure, series):
    """As it is drawn."""
    outline = figure.find(f".//path[@class='{series}']").get("d")
    return max(-int(x) for x in re.findall(r"[V ](-?\d+)", outline))


def tracks(events):
    """The slices of each track, by its name, once they are known to nest as Perfetto demands."""
    found = {}
    for named in (x for x in events if (x["ph"], x["name"]) == ("M", "thread_name")):
        found[named["pid"], named["tid"]] = named["args"]["name"], [], []
    for x in (x for x in events if x["ph"] == "X"):
        _, slices, ends = found[x["pid"], x["tid"]]
        assert x["dur"] >= 0 and (not slices or slices[-1]["ts"] <= x["ts"])
        while ends and ends[-1] <= x["ts"]:
            ends.pop()
        assert not ends or x["ts"] + x["dur"] <= ends[-1]
        slices.append(x)
        ends.append(x["ts"] + x["dur"])
    return {name: slices for name, slices, _ in found.values()}
