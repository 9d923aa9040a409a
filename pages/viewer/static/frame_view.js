// The current frame (its summary, images, bars and metrics) and the inspection tools.

const BLINK_INTERVAL_MILLISECONDS = 450;

class FrameView {
  /**
   * @param {object} config The controls message from Python's `ImageViewer`.
   * @param {BrushControl} brush Paints on the first image.
   */
  constructor({ has_inspection_tools: hasInspectionTools, palette }, brush) {
    Object.assign(this, { hasInspectionTools, palette, brush, imageViews: [], barViews: [] });
    this.frame = { images: [], bars: [], metrics: [], summary: "" };
    this.summary = createElement("p", { className: "finding" });
    this.barsTitle = createElement("span", { className: "title" });
    this.barsContainer = createElement("div", { className: "bars" }, this.barsTitle);
    this.grid = createElement("div", { className: "frame-view" }, this.barsContainer);
    this.grid.frameView = this;
    this.metrics = createElement("div", { className: "metrics" });
    this.toolbar = createElement("div", { className: "tools" }, brush.element);
    if (hasInspectionTools) {
      const tools = [this.createBlinkButton(), ...this.createGainControls()];
      this.toolbar.prepend(createToolGroup("Inspect", ...tools));
      // Removing a linked view resizes this one, and can change its colour scale.
      new ResizeObserver(() => this.encodedImages && this.drawImages()).observe(this.grid);
    }
    this.updateCharts = createChartUpdater();
  }

  /** Return the toggle that makes the second image alternate between x′ and x. */
  createBlinkButton() {
    const swapImages = () => ((this.isSwapped = !this.isSwapped), this.drawImages());
    const button = createButton("Blink", () => {
      clearInterval(this.blinkTimer);
      this.blinkTimer = this.blinkTimer ? null : setInterval(swapImages, BLINK_INTERVAL_MILLISECONDS);
      this.isSwapped = Boolean(this.blinkTimer);
      button.ariaPressed = this.isSwapped;
      this.drawImages();
    });
    return Object.assign(button, { ariaPressed: false, title: "Alternate between x and x′" });
  }

  /** Return the slider for the gain of δ, whose value is log2(255 / colour limit), and its reset. */
  createGainControls() {
    const properties = { type: "range", min: 0, max: 8, step: 0.05, ariaLabel: "Gain of δ" };
    this.gainInput = createElement("input", properties);
    const setColourLimit = (colourLimit) => {
      this.userColourLimit = colourLimit;
      this.drawImages();
    };
    this.gainInput.oninput = () => setColourLimit(Math.max(1, Math.round(255 / 2 ** this.gainInput.valueAsNumber)));
    this.gainLabel = createElement("span");
    this.autoGainButton = createButton("Auto", () => setColourLimit(null));
    this.autoGainButton.title = "Fit the gain to the perturbation";
    return [createElement("label", { className: "gain" }, this.gainLabel, this.gainInput), this.autoGainButton];
  }

  /** Return the views, this one included, that draw δ on the same colour scale as this one. */
  listLinkedViews() {
    const grids = this.grid.closest(".st-key-shared-scale")?.querySelectorAll(".frame-view") ?? [this.grid];
    return Array.from(grids, (grid) => grid.frameView);
  }

  /** Return the user's colour limit, or else the largest that `image` or a linked view's δ needs. */
  getColourLimit(image) {
    const views = this.listLinkedViews();
    const linkedLimits = views
      .filter((view) => view !== this)
      .flatMap((view) => view.frame.images.map((frameImage) => view.encodedImages[frameImage.image].limit ?? 0));
    return views.find((view) => view.userColourLimit)?.userColourLimit ?? Math.max(image.limit, ...linkedLimits);
  }

  /**
   * @param {object} frame A serialised Python `Frame`, whose tensors are indices.
   * @param {object[]} encodedImages The images to which those indices refer.
   * @param {string} settingsId Identifies the settings that produced the frame.
   */
  showFrame(frame, encodedImages, settingsId) {
    Object.assign(this, { frame, encodedImages });
    setText(this.summary, frame.summary);
    this.summary.classList.toggle("failed", frame.is_failure);
    const createMetric = ([name, value]) =>
      createElement("span", {}, `${name} `, createElement("b", {}, value));
    this.metrics.replaceChildren(...frame.metrics.map(createMetric));
    this.drawImages();
    this.drawBars();
    this.updateCharts(frame.trace_updates, settingsId);
  }

  /** Draw this view's images, and those of the linked views, whose colour scale depends on them. */
  drawImages() {
    for (const view of this.listLinkedViews()) view.drawOwnImages();
  }

  drawOwnImages() {
    const { frame, brush } = this;
    // A brush without a frame gets one unlabelled image to paint on.
    const frameImages = frame.images.length || !brush.layer ? frame.images : [{}];
    const createView = (index) => new ImageView(this.palette, this.createPointerHandlers(index));
    resizeViewList(this.imageViews, frameImages.length, this.grid, createView);
    this.grid.style.setProperty("--image-count", frameImages.length);
    this.grid.classList.toggle("equation", Boolean(frame.is_equation));
    this.barsContainer.hidden = !frame.bars.length;
    frameImages.forEach((frameImage, index) => {
      const [view, layer] = [this.imageViews[index], index === 0 && brush.layer];
      const source = frameImages[this.getSourceIndex(index)];
      const image = layer && !brush.isMask ? layer : this.composeImage(source);
      const colourLimit = frameImage.is_signed && this.getColourLimit(image);
      if (colourLimit && this.hasInspectionTools) this.showGain(colourLimit);
      const mask = this.encodedImages?.[frameImage.mask];
      const isClipped = colourLimit && image.values.some((value) => Math.abs(value) > colourLimit);
      view.setLabels(frameImage, colourLimit, isClipped);
      view.drawImage(image, {
        colourLimit,
        mask: mask && decodeImage(mask).values,
        brushMask: brush.isMask && layer?.values,
      });
      view.canvas.tabIndex = this.hasInspectionTools || layer ? 0 : -1;
      view.canvas.classList.toggle("paintable", Boolean(layer && brush.selectedTool));
    });
    this.drawMagnifiers();
  }

  /** Return the index of the frame image that a view shows, which blinking changes. */
  getSourceIndex(viewIndex) {
    return viewIndex === 1 && this.isSwapped ? 0 : viewIndex;
  }

  /** Decode a serialised `FrameImage`, as x + α·δ if it has a `perturbation`. */
  composeImage({ image: imageIndex, perturbation }) {
    const image = decodeImage(this.encodedImages[imageIndex]);
    if (!perturbation) return image;
    const [deltaIndex, alpha] = perturbation;
    const delta = decodeImage(this.encodedImages[deltaIndex]).values;
    return { ...image, values: image.values.map((value, i) => value + alpha * delta[i]) };
  }

  showGain(colourLimit) {
    if (!this.userColourLimit) this.gainInput.value = Math.log2(255 / colourLimit);
    this.autoGainButton.ariaPressed = !this.userColourLimit;
    const text = `Gain × ${+(255 / colourLimit).toPrecision(2)}`;
    this.gainInput.ariaValueText = text;
    setText(this.gainLabel, text);
  }

  drawMagnifiers() {
    this.imageViews.forEach((view, index) => {
      const source = this.frame.images[this.getSourceIndex(index)];
      const isBlinking = index === 1 && this.blinkTimer;
      setText(view.tag, isBlinking ? source.title : source?.is_failure ? "✗ failed" : "");
      view.drawMagnifier(this.magnifiedPoint, (point) => this.readPixel(index, point));
    });
  }

  /** Return the channel values that a view shows at `point`. δ is drawn from only one of them. */
  readPixel(viewIndex, point) {
    if (!this.frame.is_equation || viewIndex !== 2) return this.imageViews[viewIndex].readPixel(point);
    const [original, adversarial] = [0, 1].map((index) => readChannels(this.composeImage(this.frame.images[index]), point));
    return adversarial.map((value, channel) => value - original[channel]);
  }

  /** @returns {PointerHandlers} */
  createPointerHandlers(viewIndex) {
    const canPaint = () => viewIndex === 0 && this.brush.selectedTool;
    // The keyboard has no visible pointer, so it gets the magnifier in every viewer.
    const moveMagnifier = (point, isKeyboard) => {
      this.magnifiedPoint = isKeyboard || (this.hasInspectionTools && !canPaint()) ? point : null;
      this.drawMagnifiers();
    };
    return {
      onDown: (point, isKeyboard) => {
        if (canPaint()) this.brush.startStroke(point);
        moveMagnifier(point, isKeyboard);
      },
      onMove: (point, isKeyboard) => {
        this.brush.extendStroke(point);
        moveMagnifier(point, isKeyboard);
      },
      onUp: () => this.brush.endStroke(),
      onLeave: () => moveMagnifier(null),
    };
  }

  drawBars() {
    setText(this.barsTitle, this.frame.bars_title);
    resizeViewList(this.barViews, this.frame.bars.length, this.barsContainer, () => {
      const [label, fill, tick, text] = ["span", "i", "u", "b"].map((tag) => createElement(tag));
      const element = createElement("div", {}, label, createElement("div", {}, fill, tick), text);
      return { element, label, fill, tick, text };
    });
    this.frame.bars.forEach((bar, index) => {
      const { label, fill, tick, text } = this.barViews[index];
      label.title = bar.label;
      setText(label, bar.label);
      setText(text, bar.text);
      Object.assign(fill.style, { width: `${100 * bar.fraction}%`, background: bar.colour });
      tick.style.left = `${100 * bar.previous_fraction}%`;
      tick.hidden = bar.previous_fraction === null;
    });
  }
}
