// Series: a preview for each option of a slider, received once and then shown without a request.

/** Invert Python's `encode_series`. Return a map from each option to its `{frames, images}`. */
async function decodeSeries(compressed) {
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const { data: entries, attachment } = parseMessage(new Uint8Array(await new Response(stream).arrayBuffer()));
  let [previousImages, offset] = [[], 0];
  const decodeResidual = (image, index) => {
    if (!image) return previousImages[index];
    const length = image.shape.reduce((product, size) => product * size);
    const ResidualArray = image.is_residual_int16 ? Int16Array : Int8Array;
    const bytes = attachment.slice(offset, (offset += length * ResidualArray.BYTES_PER_ELEMENT));
    const residual = new ResidualArray(bytes.buffer);
    const values = new (image.is_int16 ? Int16Array : Uint8ClampedArray)(length);
    const previous = previousImages[index]?.values ?? values;
    for (let i = 0; i < length; i++) values[i] = previous[i] + residual[i];
    return { ...image, values };
  };
  for (const entry of entries) previousImages = entry.images = entry.images.map(decodeResidual);
  return new Map(entries.map((entry) => [entry.option, entry]));
}

class SeriesStore {
  /** @param {() => void} onLoad Called when a series has become available. */
  constructor(onLoad) {
    this.onLoad = onLoad;
    this.seriesByName = new Map(); // {id, isRequested, isReceived, entries}, by the slider's name
  }

  /** Discard each series whose settings have changed. @param {object[]} sliders Serialised `Slider`s. */
  applyConfig(sliders) {
    for (const { name, series_id: id, prefetch_series: isRequested } of sliders) {
      if (this.seriesByName.get(name)?.id !== id) this.seriesByName.set(name, { id, isRequested });
    }
  }

  /** Ask for the slider's series in the requests from now on, until it arrives. */
  requestSeries(name) {
    this.seriesByName.get(name).isRequested = true;
  }

  listPendingNames() {
    const isPending = ([, { id, isRequested, isReceived }]) => id && isRequested && !isReceived;
    return [...this.seriesByName].filter(isPending).map(([name]) => name);
  }

  async receiveSeries({ name, id }, compressed) {
    const series = this.seriesByName.get(name);
    if (series?.id !== id || series.isReceived) return;
    series.isReceived = true;
    series.entries = await decodeSeries(compressed);
    this.onLoad();
  }

  getEntry(name, option) {
    return this.seriesByName.get(name)?.entries?.get(option);
  }

  listLoadedNames() {
    return [...this.seriesByName].filter(([, series]) => series.entries).map(([name]) => name);
  }
}
