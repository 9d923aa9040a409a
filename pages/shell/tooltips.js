// Show a term's definition on hover, on keyboard focus and on a tap. `GLOSSARY` is from glossary.py.
if (!window.hasTooltips) {
  window.hasTooltips = true;
  // React must not own these elements, since their text nodes are replaced.
  const TEXT_SELECTOR = `.stHtml :is(p, th, li),
    .viewer :is(.finding, .title, .metrics > span, .slider-header > span, .group-label, .gain > span)`;
  const tooltip = Object.assign(document.createElement("div"), { id: "term-tooltip", role: "tooltip", popover: "manual" });
  document.body.append(tooltip);
  let activeTerm = null;

  /** Wrap the first occurrence of each term in the text that `element` starts with. */
  const markTerms = (element) => {
    const node = element.firstChild;
    if (node?.nodeType !== Node.TEXT_NODE || node.isMarked) return;
    const [parts, seenIndices] = [[], new Set()];
    let end = 0;
    for (const match of node.data.matchAll(new RegExp(GLOSSARY.pattern, "g"))) {
      const index = match.slice(1).findIndex(Boolean);
      if (index === -1 || seenIndices.has(index)) continue;
      seenIndices.add(index);
      const term = Object.assign(document.createElement("span"), { className: "term", tabIndex: 0, textContent: match[0] });
      term.ariaDescription = GLOSSARY.definitions[index];
      parts.push(node.data.slice(end, match.index), term);
      end = match.index + match[0].length;
    }
    if (end) node.replaceWith(...parts, node.data.slice(end));
    element.firstChild.isMarked = true;
  };

  const showTooltip = (term) => {
    tooltip.togglePopover(Boolean((activeTerm = term)));
    if (!term) return;
    tooltip.textContent = term.ariaDescription;
    const [box, gap] = [term.getBoundingClientRect(), 6];
    const fitsBelow = innerHeight - box.bottom > tooltip.offsetHeight + gap;
    tooltip.style.left = `${Math.max(gap, Math.min(box.left, innerWidth - tooltip.offsetWidth - gap))}px`;
    tooltip.style.top = `${fitsBelow ? box.bottom + gap : box.top - tooltip.offsetHeight - gap}px`;
  };

  const updatePage = () => {
    document.querySelectorAll(TEXT_SELECTOR).forEach(markTerms);
    if (activeTerm?.isConnected === false) showTooltip(null);
  };
  new MutationObserver(updatePage).observe(document.getElementById("root"), { childList: true, subtree: true });
  updatePage();

  for (const type of ["pointerover", "focusin"]) {
    addEventListener(type, ({ target }) => showTooltip(target.closest?.(".term") ?? null), true);
  }
  // A term in a slider's label must not pass its click on to the slider.
  addEventListener("click", (event) => event.target.closest?.(".term") && event.preventDefault(), true);
  addEventListener("keydown", ({ key }) => key === "Escape" && showTooltip(null), true);
  addEventListener("scroll", () => showTooltip(activeTerm?.matches(":focus-visible") ? activeTerm : null), true);
}
