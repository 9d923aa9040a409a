// Corrections to how Streamlit and Plotly handle clicks. Each page runs this script again.
if (!window.hasClickListeners) {
  window.hasClickListeners = true;
  const addListener = (type, selector, listener) =>
    addEventListener(type, (event) => event.target.closest?.(selector) && listener(event), true);

  // A lesson's answer appears at the top of the page that its link is on.
  const lessonLinks = '.st-key-lessons a, [class*="st-key-course-links-"] a';
  addListener("click", lessonLinks, () => document.querySelector("h1").scrollIntoView({ block: "end" }));

  // Plotly selects the point that was hovered last, and a tap hovers none.
  addListener("pointerdown", ".js-plotly-plot", ({ target, pointerType, clientX, clientY }) => {
    if (pointerType === "mouse") return;
    target.dispatchEvent(new MouseEvent("mousemove", { bubbles: true, clientX, clientY }));
  });

  // The second half of a double click would clear the selection that the first half made.
  addListener("mousedown", ".js-plotly-plot .draglayer", (event) => event.detail > 1 && event.stopPropagation());
}
