// The invisible component. It stores a frames message under its viewer's name and settings, and
// notifies that viewer. A viewer that is mounted later reads the message from the store.
export default function ({ data, setTriggerValue }) {
  const sendRequest = (request) => setTriggerValue("request", request);
  const message = { ...parseMessage(data), sendRequest };
  const { name, settings_id: settingsId } = message.data;
  const [store, key] = [(window.messageStore ??= new Map()), `${name}/${settingsId}`];
  store.set(key, message);
  window.dispatchEvent(new Event(`viewer-message:${name}`));
  return () => store.get(key) === message && store.delete(key);
}
