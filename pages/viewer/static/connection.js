// Requests to Python. At most one request is in flight and only the newest one is queued, so a
// slow server lowers the frame rate and never builds a backlog of stale frames.

const IDLE_POLL_MILLISECONDS = 700;
const REQUEST_TIMEOUT_MILLISECONDS = 3000; // a full-page rerun can drop a request
const RELEASE_DELAY_MILLISECONDS = 20; // Streamlit merges closer messages into one fragment rerun
const RECONNECTION_POLL_MILLISECONDS = 200;

const isConnected = () => Boolean(document.querySelector('[data-test-connection-state="CONNECTED"]'));

class Connection {
  /**
   * @param {(isDragging: boolean) => void} onDragChange Called when a drag starts or ends.
   * @param {() => void} onStatusChange Called when `isFrameStale()` may have changed.
   * @param {() => object} buildSeriesFields Returns the `series_name` that is pending, if any.
   */
  constructor(onDragChange, onStatusChange, buildSeriesFields) {
    Object.assign(this, { onDragChange, onStatusChange, buildSeriesFields });
    this.sequenceNumber = Date.now();
    this.isDragging = false;
    this.unacknowledgedRelease = null; // its sequence number
    this.releasedNames = new Set(); // of the controls whose releases are not yet acknowledged
    this.buildQueuedRequest = null;
    this.lastRequestTime = 0; // 0 while no request is in flight
    this.lastMessage = null;
    this.setStateValue = null; // Streamlit supplies a new function with every update
  }

  /**
   * Queue a request for a drag preview, replacing any request that is still queued.
   * @param {() => object} buildRequest Called only when the request is sent.
   * @param {boolean} [hasPreview] Whether a series has supplied it. A running attack still stops.
   */
  requestPreview(buildRequest, hasPreview = false) {
    if (!this.isDragging) this.setDragging(true);
    Object.assign(this, { buildQueuedRequest: buildRequest, hasQueuedPreview: hasPreview });
    this.flushQueue();
  }

  /**
   * End the drag and send the control's final state, which reruns the whole page.
   * @param {object} state `{control_name, option}`, `{control_name, layer}` or `{frame_index}`.
   */
  sendRelease(state) {
    this.setDragging(false);
    this.buildQueuedRequest = null;
    this.hasInterrupted = false;
    this.releasedNames.add(state.control_name);
    this.sendState(state);
  }

  /** Rerun the page with `state`. Send it again if the connection drops before it is acknowledged. */
  sendState(state) {
    this.unacknowledgedRelease = ++this.sequenceNumber;
    const release = { ...state, sequence_number: this.sequenceNumber };
    setTimeout(() => this.setStateValue("release", release), RELEASE_DELAY_MILLISECONDS);
    let wasDisconnected = !isConnected();
    clearInterval(this.reconnectionTimer);
    this.reconnectionTimer = setInterval(() => {
      if (!this.unacknowledgedRelease) clearInterval(this.reconnectionTimer);
      else if (!isConnected()) wasDisconnected = true;
      else if (wasDisconnected) this.sendState(state);
    }, RECONNECTION_POLL_MILLISECONDS);
    this.onStatusChange();
  }

  setDragging(isDragging) {
    this.isDragging = isDragging;
    this.onDragChange(isDragging);
  }

  /** @param {object} config A controls message, which names the last release that Python processed. */
  applyConfig(config) {
    Object.assign(this, { settingsId: config.settings_id, isInterruptible: config.is_interruptible });
    if (config.acknowledged_release === this.unacknowledgedRelease) this.unacknowledgedRelease = null;
    if (!this.unacknowledgedRelease) this.releasedNames.clear();
    this.onStatusChange();
  }

  /** Return whether the frame on screen belongs to other settings than the controls show. */
  isFrameStale() {
    if (!this.lastMessage) return false;
    return Boolean(this.unacknowledgedRelease) || this.lastMessage.data.settings_id !== this.settingsId;
  }

  /** Return whether Python's values for the controls include the user's latest input. */
  isSynchronised() {
    return !this.isDragging && !this.unacknowledgedRelease;
  }

  /** Complete the request in flight, and keep polling while slider marks or a series are pending. */
  handleMessage(message) {
    this.lastMessage = message;
    this.lastRequestTime = 0;
    this.onStatusChange();
    clearTimeout(this.idleTimer);
    const isPending = () => this.buildSeriesFields().series_name || (message.data.marks === null && !this.isDragging);
    const poll = () => isPending() && this.sendRequest(() => ({ control_name: "idle" }));
    const isResponse = Boolean(message.data.sequence_number);
    const isFirstPoll = !isResponse && this.buildSeriesFields().series_name; // it may be cached
    if (message.data.has_drag_preview) this.idleTimer = setTimeout(poll, isFirstPoll ? 0 : IDLE_POLL_MILLISECONDS);
    this.flushQueue();
  }

  /** Send the queued request. A run that has no result yet cannot answer it, so interrupt that. */
  flushQueue() {
    if (!this.buildQueuedRequest || this.unacknowledgedRelease) return;
    if (this.lastMessage?.data.has_drag_preview && !this.isFrameStale()) {
      if (this.hasQueuedPreview || this.sendRequest(this.buildQueuedRequest)) this.buildQueuedRequest = null;
    } else if (this.isInterruptible && !this.hasInterrupted) {
      this.hasInterrupted = true;
      this.sendState({ ...this.buildQueuedRequest(), is_interruption: true });
    }
  }

  /** Send `buildRequest()` unless a request or release is in flight. Return whether it was sent. */
  sendRequest(buildRequest) {
    const isInFlight = Date.now() - this.lastRequestTime < REQUEST_TIMEOUT_MILLISECONDS;
    if (isInFlight || this.isFrameStale()) return false;
    const request = { ...buildRequest(), ...this.buildSeriesFields(), sequence_number: ++this.sequenceNumber };
    this.lastMessage.sendRequest(request);
    this.lastRequestTime = Date.now();
    return true;
  }

  dispose() {
    clearTimeout(this.idleTimer);
    clearInterval(this.reconnectionTimer);
  }
}
