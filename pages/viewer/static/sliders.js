// Sliders, which send their position to Python, and the player, which runs in the browser alone.

const KEYBOARD_DEBOUNCE_MILLISECONDS = 350; // this long after the last key counts as a release
const PLAYBACK_MILLISECONDS = 6000;
const MAX_FRAME_MILLISECONDS = 900;
const TOUCH_SLOP_PIXELS = 8; // a touch that has moved less is neither a drag nor a scroll yet

/**
 * Return a range input over the indices from 0.
 * @param {(index: number) => void} onMove Called on every change of the value.
 * @param {(index: number) => void} onRelease Called when a drag that changed the value ends.
 */
function createRangeInput(onMove, onRelease) {
  const input = createElement("input", { type: "range", min: 0 });
  let [isPressed, hasMoved, debounceTimer] = [false, false, null];
  let touch = null; // {x, y, startValue, isScroll}, until a touch turns out to be a drag
  const handleMove = () => {
    hasMoved = true;
    onMove(input.valueAsNumber);
    clearTimeout(debounceTimer);
    if (!isPressed) debounceTimer = setTimeout(endDrag, KEYBOARD_DEBOUNCE_MILLISECONDS);
  };
  const confirmTouch = () => {
    if (input.value !== touch.startValue) handleMove();
    touch = null;
  };
  const endDrag = () => {
    if (touch?.isScroll) input.value = touch.startValue;
    else if (touch) confirmTouch();
    if (hasMoved) onRelease(input.valueAsNumber);
    [isPressed, hasMoved, touch] = [false, false, null];
  };
  input.onpointerdown = ({ pointerType, clientX: x, clientY: y }) => {
    isPressed = true;
    clearTimeout(debounceTimer);
    if (pointerType === "touch") touch = { x, y, startValue: input.value, isScroll: false };
  };
  const classifyTouch = ({ touches: [{ clientX, clientY }] }) => {
    if (!touch || touch.isScroll) return;
    const [dx, dy] = [Math.abs(clientX - touch.x), Math.abs(clientY - touch.y)];
    if (Math.max(dx, dy) < TOUCH_SLOP_PIXELS) return;
    if (dx >= dy) return confirmTouch();
    touch.isScroll = true;
    input.value = touch.startValue;
  };
  input.addEventListener("touchmove", classifyTouch, { passive: true });
  for (const type of ["pointerup", "touchend", "touchcancel", "blur"]) input.addEventListener(type, endDrag);
  input.oninput = () => {
    if (!touch) handleMove();
    else if (touch.isScroll) input.value = touch.startValue;
  };
  return input;
}

class SliderControl {
  /**
   * @param {(slider: SliderControl) => void} onMove
   * @param {(slider: SliderControl) => void} onRelease
   */
  constructor(onMove, onRelease) {
    this.input = createRangeInput(
      () => (this.showValue(), onMove(this)),
      () => onRelease(this),
    );
    [this.label, this.value, this.mark] = ["span", "b", "small"].map((tag) => createElement(tag));
    const header = createElement("span", { className: "slider-header" }, this.label, this.value);
    const marks = createElement("span", { className: "marks" }, this.mark);
    this.element = createElement("label", { className: "slider" }, header, this.input, marks);
  }

  /** Apply a serialised Python `Slider`. */
  applyConfig({ name, label, options, value }) {
    Object.assign(this, { name, options });
    setText(this.label, label);
    Object.assign(this.input, { ariaLabel: label, max: options.length - 1, disabled: !value });
    this.input.value = Math.max(0, options.indexOf(value));
    this.showValue();
  }

  getState() {
    return { control_name: this.name, option: this.options[this.input.valueAsNumber] };
  }

  showValue() {
    const text = this.input.disabled ? "" : this.getState().option;
    this.input.ariaValueText = text;
    setText(this.value, text);
  }

  /** Show a serialised Python `SliderMark`. With no argument, clear the mark. */
  setMark([option, text] = [null, ""]) {
    const fraction = this.options.indexOf(option) / (this.options.length - 1);
    const isRightAligned = fraction > 0.5; // the text extends towards the longer side
    setText(this.mark, text && (isRightAligned ? `${text} ▲` : `▲ ${text}`));
    this.mark.style.cssText = isRightAligned ? `right: ${100 - 100 * fraction}%` : `left: ${100 * fraction}%`;
  }
}

class Player {
  /**
   * @param {(frame: object) => void} showFrame
   * @param {(frameIndex: number) => void} onRelease Called when a drag of the slider ends.
   */
  constructor(showFrame, onRelease) {
    this.showFrame = showFrame;
    this.input = createRangeInput((index) => (this.pause(), this.seekTo(index)), onRelease);
    this.counter = createElement("b", { className: "counter" });
    this.label = createElement("span");
    this.playButton = createButton("Play", () => (this.playbackTimer ? this.pause() : this.play()));
    const backButton = createButton("‹", () => this.stepBy(-1));
    const forwardButton = createButton("›", () => this.stepBy(1));
    [backButton.ariaLabel, forwardButton.ariaLabel] = ["Step back", "Step forward"];
    this.buttons = createElement("span", { className: "buttons" }, this.playButton, backButton, forwardButton);
    const children = [this.buttons, this.label, this.input, this.counter];
    this.element = createElement("div", { className: "player", hidden: true }, ...children);
    this.buttons.onkeydown = (event) => {
      const offset = ARROW_KEY_OFFSETS[event.key]?.[0];
      if (offset) event.preventDefault(), this.stepBy(offset);
    };
  }

  /**
   * @param {object[]} frames
   * @param {{label: string, start_index: number, has_buttons: boolean}} [config] Without it, the
   *   player is hidden and the first frame is shown.
   */
  loadFrames(frames, config) {
    this.pause();
    this.frames = frames;
    this.element.hidden = !config;
    if (!config) return this.showFrame(frames[0]);
    this.buttons.hidden = !config.has_buttons;
    this.label.hidden = config.has_buttons;
    setText(this.label, config.label);
    Object.assign(this.input, { ariaLabel: config.label, max: frames.length - 1 });
    // A counter of varying width would resize the slider during a drag.
    const maxLength = Math.max(...frames.map((frame) => frame.position_label.length));
    this.counter.style.width = `${maxLength + 1}ch`;
    this.seekTo(config.start_index);
  }

  seekTo(frameIndex) {
    this.input.value = this.frameIndex = clamp(frameIndex, 0, this.frames.length - 1);
    const frame = this.frames[this.frameIndex];
    this.input.ariaValueText = frame.position_label;
    setText(this.counter, frame.position_label);
    this.showFrame(frame);
  }

  stepBy(offset) {
    this.pause();
    this.seekTo(this.frameIndex + offset);
  }

  play() {
    const lastIndex = this.frames.length - 1;
    const advanceFrame = () => {
      this.seekTo(this.frameIndex + 1);
      if (this.frameIndex === lastIndex) this.pause();
    };
    if (this.frameIndex === lastIndex) this.seekTo(0);
    const interval = Math.min(MAX_FRAME_MILLISECONDS, PLAYBACK_MILLISECONDS / lastIndex);
    this.playbackTimer = setInterval(advanceFrame, interval);
    setText(this.playButton, "Pause");
  }

  pause() {
    clearInterval(this.playbackTimer);
    this.playbackTimer = null;
    setText(this.playButton, "Play");
  }
}
