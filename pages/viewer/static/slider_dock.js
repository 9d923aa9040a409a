// Every page has κ and c in the sidebar. A viewer that previews their drags owns those sliders.

/**
 * Keep `sliders` in the sidebar's dock while the sidebar is open, and in their viewer otherwise.
 * @param {Element} sliders Must be a child of the viewer.
 * @param {AbortSignal} signal Removes `sliders` from the page.
 */
function dockSliders(sliders, signal) {
  const placeholder = document.createComment("");
  sliders.before(placeholder);
  const moveSliders = () => {
    const dock = document.querySelector('[data-testid="stSidebar"][data-collapsed="false"] .slider-dock');
    if (dock && sliders.parentElement !== dock) dock.replaceChildren(sliders);
    if (!dock && placeholder.nextSibling !== sliders) placeholder.after(sliders);
  };
  const observer = new MutationObserver(moveSliders);
  observer.observe(document.body, { childList: true, subtree: true, attributeFilter: ["data-collapsed"] });
  signal.onabort = () => (observer.disconnect(), sliders.remove());
}
