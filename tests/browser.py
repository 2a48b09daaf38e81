"""What must hold of a report's layout in a browser."""

_STICKING_OUT = """[...document.querySelectorAll("main *:not(svg *)")]
  .filter((element) => element.getBoundingClientRect().right > document.documentElement.clientWidth + 1)
  .map((element) => `sticks out: ${element.outerHTML.slice(0, 80)}`)"""

# Each line of text and each picture is a box. Within a list that scrolls, only its own boxes are compared.
_OVERLAPPING = """() => {
  const layers = new Map();
  const add = (element, name, boxes) => {
    const layer = element.closest(".tall");
    if (!layers.has(layer)) layers.set(layer, []);
    for (const box of boxes) if (box.width) layers.get(layer).push({ name, box });
  };
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  const range = document.createRange();
  for (let node; (node = walker.nextNode()); ) {
    if (!node.data.trim() || node.parentElement.closest("svg")) continue;
    range.selectNodeContents(node);
    add(node.parentElement, node.data.trim().slice(0, 40), range.getClientRects());
  }
  for (const picture of document.querySelectorAll("main :is(img, svg, input)"))
    add(picture, picture.tagName, picture.getClientRects());
  const found = [];
  for (const boxes of layers.values()) {
    boxes.sort((one, other) => one.box.top - other.box.top);
    boxes.forEach((one, place) => {
      for (let next = place + 1; boxes[next]?.box.top < one.box.bottom - 4; next++) {
        const { name, box } = boxes[next];
        if (Math.min(one.box.right, box.right) - Math.max(one.box.left, box.left) > 1)
          found.push(`overlap: ${one.name} and ${name}`);
      }
    });
  }
  return found;
}"""


def layout_faults(page):
    """With every disclosure open, what sticks out of the page or lies over something else."""
    page.evaluate("document.querySelectorAll('details').forEach((element) => (element.open = true))")
    return page.evaluate(_STICKING_OUT) + page.evaluate(_OVERLAPPING)
