/** Split `bytes` into JSON, as `text` and `data`, and the `attachment` that follows a zero byte. */
function parseMessage(bytes) {
  const separatorIndex = bytes.indexOf(0);
  const end = separatorIndex < 0 ? bytes.length : separatorIndex;
  const text = new TextDecoder().decode(bytes.subarray(0, end));
  return { text, data: JSON.parse(text), attachment: bytes.subarray(end + 1) };
}
