"""HTML as a tree. A string becomes text or an attribute's value, never markup."""

from xml.etree.ElementTree import Element, tostring

from distquant.base.logs import printable


def tag(name: str, /, *children: Element | str, **attributes: str) -> Element:
    """`class_` stands for `class`, and `http_equiv` for `http-equiv`."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(key.rstrip("_").replace("_", "-"), value)
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def document(root: Element) -> str:
    return printable(f"<!doctype html>\n{tostring(root, encoding='unicode', method='html')}\n")


def note(*children: Element | str) -> Element:
    return tag("p", *children, class_="note")


def table(labels: list[str], numbers: list[str], rows: list[Element]) -> Element:
    """The columns of labels come first, then those of numbers."""
    heads = [tag("th", text) for text in labels]
    heads += [tag("th", text, class_="number") for text in numbers]
    whole = tag("table", tag("thead", tag("tr", *heads)), tag("tbody", *rows))
    return tag("div", whole, class_="scroll")


def row(labels: list[str], numbers: list[str], **attributes: str) -> Element:
    cells = [tag("td", label) for label in labels]
    return tag("tr", *cells, *(tag("td", text, class_="number") for text in numbers), **attributes)
