// Stop the timer of Streamlit's running icon, which the stylesheet hides. Each tick makes React
// restart its rendering of lazily loaded elements, so on a busy machine the sidebar would stay a
// skeleton until the run ends. No option disables the timer, so this calls its effect's cleanup.
if (!window.hasRunningIconObserver) {
  window.hasRunningIconObserver = true;
  const MAX_ANCESTOR_COUNT = 3; // from the icon's element to the component that owns the timer
  const stopTimer = () => {
    const icon = document.querySelector('[data-testid="stStatusWidgetRunningIcon"]') ?? {};
    let fiber = icon[Object.keys(icon).find((key) => key.startsWith("__reactFiber"))];
    for (let count = 0; fiber && count < MAX_ANCESTOR_COUNT; count++) {
      fiber = fiber.return;
      const effect = fiber?.updateQueue?.lastEffect;
      const cleanUp = (effect?.inst ?? effect)?.destroy;
      if (String(cleanUp).includes("clearInterval")) cleanUp();
    }
  };
  new MutationObserver(stopTimer).observe(document.getElementById("root"), { childList: true, subtree: true });
}
