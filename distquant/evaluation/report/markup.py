"""Building HTML as a tree, so that a string becomes text or an attribute's value, never markup."""

from xml.etree.ElementTree import Element, tostring

from distquant.base.logs import printable
from distquant.evaluation.report.tables import Table


def tag(name: str, /, *children: Element | str, **attributes: str) -> Element:
    """Build an element. The keyword `class_` gives `class`, and `http_equiv` gives `http-equiv`."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(key.rstrip("_").replace("_", "-"), value)

    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element) > 0:
            # ElementTree keeps text that follows an element in that element's `tail`.
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def document(root: Element) -> str:
    """Serialize an `html` element as a whole page."""
    return printable(f"<!doctype html>\n{tostring(root, encoding='unicode', method='html')}\n")


def note(text: str) -> Element:
    """Build a paragraph of explanation, which the page shows in grey."""
    return tag("p", text, class_="note")


def html_table(table: Table, best_row: int | None = None) -> Element:
    """Build a table that scrolls, with its figures on the right and `best_row` highlighted."""
    labels = len(table.label_headings)

    def cells(name: str, texts: list[str]) -> list[Element]:
        label_cells = [tag(name, text) for text in texts[:labels]]
        figure_cells = [tag(name, text, class_="number") for text in texts[labels:]]
        return label_cells + figure_cells

    body = tag("tbody")
    for number, texts in enumerate(table.rows):
        row = tag("tr", *cells("td", texts))
        if number == best_row:
            row.set("class", "best")
        body.append(row)
    head = tag("thead", tag("tr", *cells("th", table.headings)))
    return tag("div", tag("table", head, body), class_="scroll")
