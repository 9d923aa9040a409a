// One image of a frame, with its labels and its magnifier. Points are {x, y} in the image's pixels.

const MAX_SMALL_WIDTH = 120; // in a wider image, a single pixel is too small to see
const MAX_SPARSE_FRACTION = 0.02;
const MAGNIFIER_PIXEL_COUNT = 7; // per side
const FROZEN_PIXEL_COLOUR = [141, 150, 160];
const BRUSH_MASK_COLOUR = [143, 95, 214];
const ARROW_KEY_OFFSETS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const formatSigned = (value) => (value > 0 ? `+${value}` : `${value}`.replace("-", "−"));

/** Return the value of each channel of a C×H×W image at the integer coordinates `x` and `y`. */
function readChannels({ shape: [channelCount, height, width], values }, { x, y }) {
  return Array.from({ length: channelCount }, (_, channel) => values[(channel * height + y) * width + x]);
}

/**
 * Callbacks for the pointer, and for the arrow keys and Space, which emulate it.
 * @typedef {object} PointerHandlers
 * @property {(point: object, isKeyboard?: boolean) => void} onDown
 * @property {(point: object, isKeyboard?: boolean) => void} onMove
 * @property {() => void} onUp
 * @property {() => void} onLeave
 */

class ImageView {
  /**
   * @param {{darker: number[], unchanged: number[], lighter: number[]}} palette RGB colours for δ.
   * @param {PointerHandlers} handlers
   */
  constructor(palette, handlers) {
    this.palette = palette;
    this.title = createElement("span", { className: "title" });
    this.headline = createElement("strong");
    this.canvas = createElement("canvas", { role: "img" });
    this.magnifier = createElement("canvas", { className: "magnifier", width: 98, height: 98, hidden: true });
    this.badge = createElement("output");
    this.tag = createElement("span", { className: "tag" });
    this.caption = createElement("div", { className: "caption" });
    const header = createElement("figcaption", {}, this.title, this.headline);
    const layers = [this.canvas, this.magnifier, this.badge, this.tag];
    const container = createElement("div", { className: "canvas-container" }, ...layers);
    this.element = createElement("figure", {}, header, container, this.caption);
    this.attachHandlers(handlers);
  }

  attachHandlers({ onDown, onMove, onUp, onLeave }) {
    const canvas = this.canvas;
    const getPoint = (event) => ({
      x: (event.offsetX / canvas.clientWidth) * canvas.width,
      y: (event.offsetY / canvas.clientHeight) * canvas.height,
    });
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      onDown(getPoint(event));
    };
    canvas.onpointermove = (event) => onMove(getPoint(event));
    canvas.onpointerup = canvas.onpointercancel = () => onUp();
    canvas.onpointerleave = (event) => event.pointerType === "touch" || onLeave();
    canvas.onblur = () => (onUp(), onLeave());
    canvas.onkeyup = (event) => event.key === " " && onUp();
    canvas.onkeydown = (event) => {
      if (!(event.key in ARROW_KEY_OFFSETS) && event.key !== " ") return;
      event.preventDefault();
      const { width, height } = canvas;
      const { x, y } = (this.keyboardCursor ??= { x: (width >> 1) + 0.5, y: (height >> 1) + 0.5 });
      const [dx, dy] = ARROW_KEY_OFFSETS[event.key] ?? [0, 0];
      const stride = event.shiftKey ? Math.ceil(width / 16) : 1;
      this.keyboardCursor = {
        x: clamp(x + stride * dx, 0.5, width - 0.5),
        y: clamp(y + stride * dy, 0.5, height - 0.5),
      };
      const handleKey = event.key === " " && !event.repeat ? onDown : onMove;
      handleKey(this.keyboardCursor, true);
    };
  }

  /**
   * Set the title, the headline and the caption. A δ with no caption gets a colour scale.
   * @param {object} frameImage A serialised Python `FrameImage`.
   * @param {number} [colourLimit] The value of |δ|, out of 255, at the ends of the colour scale.
   * @param {boolean} [isClipped] Whether some values lie beyond the colour scale.
   */
  setLabels(frameImage, colourLimit, isClipped) {
    const { title = "", headline = "", headline_colour: headlineColour = "", caption = "" } = frameImage;
    setText(this.title, title);
    setText(this.headline, headline);
    this.headline.style.color = headlineColour;
    this.canvas.ariaLabel = `${title} ${headline}`.trim() || "Drawing area";
    this.element.className = frameImage.is_failure ? "failed" : "";
    const hasScale = Boolean(frameImage.is_signed && !caption);
    const [atMost, atLeast] = isClipped ? ["≤", "≥"] : ["", ""];
    const scaleEnds = [
      [`${atMost}−${colourLimit}/255`, createElement("small", {}, " darker")],
      [createElement("small", {}, "lighter "), `${atLeast}+${colourLimit}/255`],
    ];
    this.caption.replaceChildren(...(hasScale ? scaleEnds : [[caption]]).map((parts) => createElement("span", {}, ...parts)));
    const colourStops = Object.values(this.palette).map((rgb) => `rgb(${rgb})`);
    this.caption.style.borderImage = hasScale ? `linear-gradient(90deg, ${colourStops}) 1` : "";
    this.caption.classList.toggle("colour-scale", hasScale);
  }

  /**
   * @param {{shape: number[], values: ArrayLike<number>}} image C×H×W values out of 255.
   * @param {object} options
   * @param {number} [options.colourLimit] If set, the image is a δ, whose colour saturates here.
   * @param {ArrayLike<number>} [options.mask] H×W. Pixels at 0 are greyed out.
   * @param {ArrayLike<number>} [options.brushMask] H×W. Pixels above 0 are tinted.
   */
  drawImage({ shape, values }, { colourLimit, mask, brushMask }) {
    const [channelCount, height, width] = shape;
    const [canvas, pixelCount] = [this.canvas, height * width];
    if (canvas.width !== width || canvas.height !== height) {
      Object.assign(canvas, { width, height });
      canvas.classList.toggle("pixelated", width <= MAX_SMALL_WIDTH);
      this.keyboardCursor = null;
    }
    const { darker, unchanged, lighter } = this.palette;
    const imageData = new ImageData(width, height);
    for (let pixel = 0; pixel < pixelCount; pixel++) {
      const saturatedColour = values[pixel] > 0 ? lighter : darker;
      const saturation = colourLimit && Math.min(1, Math.abs(values[pixel]) / colourLimit);
      for (let channel = 0; channel < 3; channel++) {
        let value = colourLimit
          ? unchanged[channel] + saturation * (saturatedColour[channel] - unchanged[channel])
          : values[channelCount === 3 ? channel * pixelCount + pixel : pixel];
        if (mask && !mask[pixel]) value += 0.75 * (FROZEN_PIXEL_COLOUR[channel] - value);
        if (brushMask?.[pixel]) value += 0.45 * (BRUSH_MASK_COLOUR[channel] - value);
        imageData.data[4 * pixel + channel] = value;
      }
      imageData.data[4 * pixel + 3] = 255;
    }
    canvas.getContext("2d").putImageData(imageData, 0, 0);
    this.currentImage = { shape, values, isSigned: Boolean(colourLimit) };
    if (colourLimit && width > MAX_SMALL_WIDTH) this.dilateSparsePixels(values, width);
  }

  /** If δ is sparse, draw each of its nonzero `values` as a 3×3 square. */
  dilateSparsePixels(values, width) {
    const nonzeroCount = values.reduce((count, value) => count + (value !== 0), 0);
    if (nonzeroCount > MAX_SPARSE_FRACTION * values.length) return;
    const context = this.canvas.getContext("2d");
    values.forEach((value, pixel) => {
      if (!value) return;
      context.fillStyle = `rgb(${value > 0 ? this.palette.lighter : this.palette.darker})`;
      context.fillRect((pixel % width) - 1, Math.floor(pixel / width) - 1, 3, 3);
    });
  }

  readPixel(point) {
    return readChannels(this.currentImage, point);
  }

  /**
   * Magnify the pixel at `point`, and show its values in the badge.
   * @param {?{x: number, y: number}} point Null hides the magnifier.
   * @param {(pixel: {x: number, y: number}) => number[]} readPixel Returns the values to show.
   */
  drawMagnifier(point, readPixel) {
    this.magnifier.hidden = !point;
    if (!point) return setText(this.badge, "");
    const { width, height } = this.canvas;
    const x = clamp(Math.floor(point.x), 0, width - 1);
    const y = clamp(Math.floor(point.y), 0, height - 1);
    const context = this.magnifier.getContext("2d");
    const [size, radius] = [this.magnifier.width, MAGNIFIER_PIXEL_COUNT >> 1];
    const cellSize = size / MAGNIFIER_PIXEL_COUNT;
    const sourceRectangle = [x - radius, y - radius, MAGNIFIER_PIXEL_COUNT, MAGNIFIER_PIXEL_COUNT];
    Object.assign(context, { imageSmoothingEnabled: false, strokeStyle: "#e8710a", lineWidth: 2 });
    context.clearRect(0, 0, size, size);
    context.drawImage(this.canvas, ...sourceRectangle, 0, 0, size, size);
    context.strokeRect(radius * cellSize, radius * cellSize, cellSize, cellSize);
    this.magnifier.style.left = `${(100 * (x + 0.5)) / width}%`;
    this.magnifier.style.top = `${(100 * (y + 0.5)) / height}%`;
    const text = readPixel({ x, y }).map(this.currentImage.isSigned ? formatSigned : String).join(" ");
    setText(this.badge, `row ${y}, column ${x}: ${text}`);
  }
}
