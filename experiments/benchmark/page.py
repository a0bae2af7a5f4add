"""Puts saved tables in a page, each between `<!-- decode on gpu -->` or such and `<!-- end -->`."""

import re

from absl import logging

from experiments.benchmark.tables import Table

# A place holds no other marker, so one that lacks its end cannot swallow the text after it.
PLACE = re.compile(r"<!-- (\w+ on \w+) -->(?:(?!<!--).)*<!-- end -->", re.DOTALL)


def rewrite(text: str, tables: dict[str, Table]) -> str:
    """A place that has no saved table stays as it is."""

    def filled(place: re.Match[str]) -> str:
        if place[1] not in tables:
            return place[0]
        return f"<!-- {place[1]} -->\n\n{tables[place[1]].markdown()}\n\n<!-- end -->"

    for name in sorted(tables.keys() - set(PLACE.findall(text))):
        logging.warning("The page has no place for a table: <!-- %s --> <!-- end -->", name)
    return PLACE.sub(filled, text)
