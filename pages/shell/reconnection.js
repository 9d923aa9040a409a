// Rerun the page from its URL after a reconnection. A dropped connection stops the server's run and
// loses any Back or Forward, and Streamlit reruns only if the browser saw a run in progress.
if (!window.hasReconnectionObserver) {
  window.hasReconnectionObserver = true;
  const SETTLING_MILLISECONDS = 800; // for a request that is sent again to update the URL first
  let wasDisconnected = false;
  let timer;
  const scheduleRerun = ({ testConnectionState, testScriptState }) => {
    clearTimeout(timer);
    if (testConnectionState !== "CONNECTED") wasDisconnected = true;
    else if (wasDisconnected && testScriptState === "notRunning") {
      timer = setTimeout(() => {
        wasDisconnected = false;
        dispatchEvent(new PopStateEvent("popstate"));
      }, SETTLING_MILLISECONDS);
    }
  };
  const app = document.querySelector("[data-test-connection-state]");
  const attributeFilter = ["data-test-connection-state", "data-test-script-state"];
  new MutationObserver(() => scheduleRerun(app.dataset)).observe(app, { attributeFilter });
}
