from xml.etree import ElementTree


def read_svg_texts(path):
    """Return the set of strings that an SVG file draws."""
    return {element.text for element in ElementTree.parse(path).iterfind(".//{*}text")}
