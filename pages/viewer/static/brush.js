// The brush: its layer, its strokes, and the buttons for its tools and presets.
// Points are {x, y} in the layer's pixels.

const MIN_BRUSH_RADIUS = 0.71; // half a pixel's diagonal, so that every point paints a pixel

/** Return a group of `controls` that follow a visible `label`. */
function createToolGroup(label, ...controls) {
  const labelElement = createElement("span", { className: "group-label" }, label);
  return createElement("div", { className: "tool-group", role: "group", ariaLabel: label }, labelElement, ...controls);
}

class BrushControl {
  /**
   * @param {Connection} connection
   * @param {() => void} onChange Called when the layer or the selected tool changes.
   */
  constructor(connection, onChange) {
    Object.assign(this, { connection, onChange, layer: null, selectedTool: null, stroke: null });
    this.element = createElement("div", { className: "brush" });
  }

  /** @param {?object} brush A serialised Python `Brush`, or null to remove the brush. */
  applyConfig(brush) {
    this.layer = null;
    if (!brush) return this.element.replaceChildren();
    const { tools, presets, radius, is_mask: isMask } = brush;
    Object.assign(this, { radius, isMask, tools: new Map(tools), presets: new Map(presets) });
    this.loadLayer(brush.layer);
    const labels = [...this.tools.keys(), ...this.presets.keys()];
    if (`${labels}` !== `${this.labels}`) {
      this.labels = labels;
      this.buttons = labels.map((label) => createButton(label, () => this.handleClick(label)));
      this.element.replaceChildren(createToolGroup(isMask ? "Mask" : "Brush", ...this.buttons));
      this.selectTool(isMask ? null : labels[0]);
    }
  }

  loadLayer(image) {
    this.layer = { shape: image.shape, values: decodeImage(image).values.slice() };
  }

  handleClick(label) {
    if (this.presets.has(label)) {
      this.loadLayer(this.presets.get(label));
      this.connection.sendRelease(this.serialiseState());
    } else {
      this.selectTool(this.isMask && label === this.selectedTool ? null : label);
    }
    this.onChange();
  }

  selectTool(label) {
    this.selectedTool = label;
    for (const button of this.buttons) {
      if (this.tools.has(button.textContent)) button.ariaPressed = button.textContent === label;
    }
  }

  serialiseState() {
    return { control_name: "brush", layer: encodeBase64(this.layer.values) };
  }

  startStroke(point) {
    this.stroke = { lastPoint: point, paintedPixels: new Set() };
    this.extendStroke(point);
  }

  extendStroke(point) {
    if (!this.stroke) return;
    const { lastPoint, paintedPixels } = this.stroke;
    const previousCount = paintedPixels.size;
    const [dx, dy] = [point.x - lastPoint.x, point.y - lastPoint.y];
    const discCount = Math.ceil(2 * Math.hypot(dx, dy)) || 1;
    for (let n = 1; n <= discCount; n++) {
      this.paintDisc(lastPoint.x + (n / discCount) * dx, lastPoint.y + (n / discCount) * dy);
    }
    this.stroke.lastPoint = point;
    if (paintedPixels.size === previousCount) return;
    this.onChange();
    this.connection.requestPreview(() => this.serialiseState());
  }

  /** Add the tool's increment to the pixels around (x, y), at most once per pixel and stroke. */
  paintDisc(x, y) {
    const { shape, values } = this.layer;
    const [channelCount, height, width] = shape;
    const radius = Math.max(this.radius, MIN_BRUSH_RADIUS);
    const increment = this.tools.get(this.selectedTool);
    const { paintedPixels } = this.stroke;
    for (let row = Math.max(0, Math.floor(y - radius)); row < Math.min(height, y + radius); row++) {
      for (let column = Math.max(0, Math.floor(x - radius)); column < Math.min(width, x + radius); column++) {
        const pixel = row * width + column;
        if (paintedPixels.has(pixel) || Math.hypot(column + 0.5 - x, row + 0.5 - y) > radius) continue;
        paintedPixels.add(pixel);
        for (let channel = 0; channel < channelCount; channel++) {
          values[channel * height * width + pixel] += increment;
        }
      }
    }
  }

  endStroke() {
    if (this.stroke) this.connection.sendRelease(this.serialiseState());
    this.stroke = null;
  }
}
