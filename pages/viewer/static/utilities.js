// DOM, decoding and chart utilities. Strings are inserted as text nodes, never parsed as HTML.

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const createButton = (label, onclick) => createElement("button", { type: "button", onclick }, label);
const clamp = (value, minimum, maximum) => Math.min(maximum, Math.max(minimum, value));

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Add or remove views at the end of `views`, in place, until there are `count`.
 * @param {{element: Element}[]} views
 * @param {number} count
 * @param {Element} parent Contains each view's element.
 * @param {(index: number) => {element: Element}} createView
 */
function resizeViewList(views, count, parent, createView) {
  while (views.length > count) views.pop().element.remove();
  while (views.length < count) {
    views.push(createView(views.length));
    parent.append(views.at(-1).element);
  }
}

/** Return an image from Python's `encode_image`, with its C×H×W `values` cached as a typed array. */
function decodeImage(image) {
  if (!image.values) {
    const text = atob(image.data);
    const bytes = new Uint8ClampedArray(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    image.values = image.is_int16 ? new Int16Array(bytes.buffer) : bytes;
  }
  return image;
}

const encodeBase64 = (bytes) => btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));

/**
 * Return a function that updates the page's Plotly charts, at most once per animation frame.
 * Its arguments are a frame's `trace_updates`, {chartName: {traceIndex: newValues}}, and the
 * identifier of its settings. A chart of other settings is left unchanged.
 */
function createChartUpdater() {
  let [pendingUpdates, pendingSettingsId] = [null, null];
  const applyUpdates = () => {
    for (const [chartName, traces] of Object.entries(pendingUpdates)) {
      const chart = document.querySelector(`.st-key-${CSS.escape(chartName)} .js-plotly-plot`);
      const traceIndices = Object.keys(traces).map(Number);
      if (chart?.layout?.meta !== pendingSettingsId) continue;
      if (!traceIndices.every((index) => index < chart.data.length)) continue;
      // Unlike Plotly.restyle, Plotly.animate keeps the axes. It can drop a trace that `data` omits.
      const data = chart.data.map((_, index) => traces[index] ?? {});
      const redraw = data.some((trace) => trace.x?.length === 0); // only a redraw erases a trace
      window.Plotly.animate(chart, { data }, { transition: { duration: 0 }, frame: { duration: 0, redraw } });
    }
    pendingUpdates = null;
  };
  return (updates, settingsId) => {
    if (!pendingUpdates) requestAnimationFrame(applyUpdates);
    [pendingUpdates, pendingSettingsId] = [updates, settingsId];
  };
}
