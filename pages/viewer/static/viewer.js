// The visible component. Streamlit calls the default export whenever Python's data changes.

class ImageViewer {
  /** @param {object} config The controls message from Python's `ImageViewer`. */
  constructor(config) {
    this.name = config.name;
    this.connection = new Connection(
      (isDragging) => this.lockTextHeights(isDragging),
      () => this.updateStaleness(),
      () => this.buildSeriesFields(),
    );
    this.seriesStore = new SeriesStore(() => this.handleSeriesLoad());
    this.draggedSlider = null;
    this.shownEntry = null; // the entry of a series, while one is on screen
    this.brush = new BrushControl(this.connection, () => this.frameView.drawImages());
    const frameView = (this.frameView = new FrameView(config, this.brush));
    this.player = new Player(
      (frame) => frameView.showFrame(frame, this.encodedImages, this.framesSettingsId),
      (index) => config.has_scrub_callback && this.connection.sendRelease({ frame_index: index }),
    );
    this.sliders = [];
    this.slidersContainer = createElement("div", { className: "sliders" });
    const content = [frameView.summary, frameView.grid, frameView.metrics];
    const controls = [this.slidersContainer, this.player.element, frameView.toolbar];
    const className = config.has_inspection_tools ? "viewer inspectable" : "viewer";
    this.element = createElement("div", { className }, ...content, ...controls);
    this.abortController = new AbortController();
    addEventListener(`viewer-message:${this.name}`, () => this.receiveMessage(), this.abortController);
    if (config.has_inspection_tools) dockSliders(this.slidersContainer, this.abortController.signal);
  }

  /** Apply a controls message, unless its values are older than the user's latest input. */
  applyConfig(config) {
    this.element.style.setProperty("--max-image-width", `${config.max_image_width / 16}rem`);
    this.seriesStore.applyConfig(config.sliders);
    this.connection.applyConfig(config);
    if (!this.connection.isSynchronised()) return;
    const createSlider = () => new SliderControl((slider) => this.previewSlider(slider), (slider) => this.releaseSlider(slider));
    resizeViewList(this.sliders, config.sliders.length, this.slidersContainer, createSlider);
    config.sliders.forEach((slider, index) => this.sliders[index].applyConfig(slider));
    this.updateStaleness();
    this.brush.applyConfig(config.brush);
    if (this.encodedImages || !config.brush?.is_mask) this.frameView.drawImages();
  }

  /** Show the preview at the slider's option: from its series, or else from a request. */
  previewSlider(slider) {
    this.draggedSlider = slider;
    this.seriesStore.requestSeries(slider.name);
    const entry = this.getSeriesEntry(slider);
    this.connection.requestPreview(() => slider.getState(), Boolean(entry));
    if (entry && entry !== this.shownEntry) {
      this.loadFrames({ ...entry, has_drag_preview: true });
      this.shownEntry = entry;
    }
    this.updateStaleness();
  }

  releaseSlider(slider) {
    this.draggedSlider = null;
    this.connection.sendRelease(slider.getState());
  }

  /** Return the entry for the slider's option, unless another control has just outdated the series. */
  getSeriesEntry(slider) {
    const isOutdated = [...this.connection.releasedNames].some((name) => name !== slider.name);
    return isOutdated ? null : this.seriesStore.getEntry(slider.name, slider.getState().option);
  }

  handleSeriesLoad() {
    if (this.draggedSlider) this.previewSlider(this.draggedSlider);
    this.updateStaleness();
  }

  buildSeriesFields() {
    const [pendingNames, draggedName] = [this.seriesStore.listPendingNames(), this.draggedSlider?.name];
    const name = pendingNames.includes(draggedName) ? draggedName : pendingNames[0];
    return { series_name: name, dragged_name: draggedName };
  }

  /** Fade the frame if it belongs to other settings, and list the loaded series in the DOM. */
  updateStaleness() {
    const isEntryCurrent = () => this.sliders.some((slider) => this.getSeriesEntry(slider) === this.shownEntry);
    this.element.classList.toggle("stale", this.shownEntry ? !isEntryCurrent() : this.connection.isFrameStale());
    this.element.dataset.series = this.seriesStore.listLoadedNames().join(" ");
  }

  /** Show the frames message that the transport component has stored for this viewer, if any. */
  receiveMessage() {
    const message = window.messageStore?.get(`${this.name}/${this.connection.settingsId}`);
    if (!message || message === this.connection.lastMessage) return;
    const { frames, series, settings_id: settingsId } = message.data;
    const isRepeated = this.framesSettingsId === settingsId && message.text === this.connection.lastMessage.text;
    const isOvertaken = this.draggedSlider && this.shownEntry && this.shownEntry === this.getSeriesEntry(this.draggedSlider);
    // Loading repeated frames would reset the player's position.
    if (frames && !isRepeated && !isOvertaken) this.loadFrames(message.data);
    if (series) this.seriesStore.receiveSeries(series, message.attachment);
    for (const slider of this.sliders) slider.setMark(message.data.marks?.[slider.name]);
    this.connection.handleMessage(message);
  }

  loadFrames({ frames, images, player, has_drag_preview: hasDragPreview, settings_id: settingsId }) {
    Object.assign(this, { encodedImages: images, framesSettingsId: settingsId, shownEntry: null });
    const isDynamic = Boolean(player || hasDragPreview || this.frameView.hasInspectionTools);
    this.element.classList.toggle("dynamic", isDynamic);
    this.player.loadFrames(frames, player);
  }

  /** Fix the text's heights during a drag, so that a reflow cannot move the dragged control. */
  lockTextHeights(isLocked) {
    document.body.classList.toggle("dragging", isLocked); // style.css fades what a preview outdates
    for (const element of this.element.querySelectorAll(".finding, figcaption, .metrics")) {
      element.style.height = isLocked ? `${element.offsetHeight}px` : "";
    }
  }

  dispose() {
    this.abortController.abort();
    if (this.connection.isDragging) this.lockTextHeights(false);
    this.player.pause();
    clearInterval(this.frameView.blinkTimer);
    this.connection.dispose();
    this.element.remove();
  }
}

export default function ({ data, parentElement, setStateValue }) {
  const config = JSON.parse(new TextDecoder().decode(data));
  const isNew = parentElement.viewer?.name !== config.name;
  if (isNew) {
    parentElement.viewer?.dispose();
    parentElement.viewer = new ImageViewer(config);
    parentElement.append(parentElement.viewer.element);
  }
  const viewer = parentElement.viewer;
  viewer.connection.setStateValue = setStateValue;
  viewer.applyConfig(config);
  viewer.receiveMessage();
  viewer.connection.flushQueue();
  return () => viewer.dispose();
}
