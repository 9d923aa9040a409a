"""JSON serialisation of frames for the browser."""

import base64
import json
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from torch import Tensor

from cw_core.display.perturbation import compute_colour_limit, select_strongest_channel
from cw_core.report.plotting.frames import Frame, FrameImage
from pages.jobs.cache import memoize_with_lock

type Json = dict[str, Any]
type _TensorKind = Literal["raw", "signed", "mask"]  # "signed" is reduced to one channel


def encode_image(image: Tensor) -> Json:
    """Encode a C×H×W `image` as integers out of 255: uint8, or int16 if any is negative."""
    values = (255 * image.detach().cpu()).round().numpy()
    is_int16 = bool(values.min() < 0)
    data = base64.b64encode(values.astype("<i2" if is_int16 else np.uint8).tobytes()).decode()
    return {"shape": list(image.shape), "is_int16": is_int16, "data": data}


def _encode_frames(*frames: Frame) -> Json:
    """Return {"frames": …, "images": …}, where each tensor of a frame is an index into "images".

    A tensor that several frames or images share is encoded once.
    """
    images: list[Json] = []
    image_indices: dict[tuple[int, _TensorKind], int] = {}

    def register_tensor(tensor: Tensor, kind: _TensorKind) -> int:
        if (key := (id(tensor), kind)) not in image_indices:
            image_indices[key] = len(images)
            if kind == "signed":
                plane = select_strongest_channel(tensor)
                images.append(encode_image(plane[None]) | {"limit": compute_colour_limit(plane)})
            else:
                images.append(encode_image(tensor[None].float() if kind == "mask" else tensor))
        return image_indices[key]

    def encode_frame_image(frame_image: FrameImage) -> Json:
        kind: _TensorKind = "signed" if frame_image.is_signed else "raw"
        encoded = frame_image._asdict() | {"image": register_tensor(frame_image.image, kind)}
        if frame_image.perturbation:
            delta, alpha = frame_image.perturbation
            encoded["perturbation"] = [register_tensor(delta, "raw"), float(alpha)]
        if frame_image.mask is not None:
            encoded["mask"] = register_tensor(frame_image.mask, "mask")
        return encoded

    def encode_frame(frame: Frame) -> Json:
        return vars(frame) | {
            "images": [encode_frame_image(frame_image) for frame_image in frame.images],
            "bars": [_convert_to_json(bar._asdict()) for bar in frame.bars],
            "metrics": list(frame.metrics.items()),
            "trace_updates": _convert_to_json(frame.trace_updates),
        }

    return {"frames": [encode_frame(frame) for frame in frames], "images": images}


encode_frames = memoize_with_lock(_encode_frames)


def encode_series(frames: Iterable[tuple[str, Frame]]) -> bytes:
    """Compress the frames of a slider's options, whose images must have the same shapes.

    The stream has a JSON list with an entry for each option, a zero byte, and then the difference
    of each image from that of the previous frame. An image with no difference is null.
    """
    entries: list[Json] = []
    residuals: list[bytes] = []
    previous_values: dict[int, np.ndarray] = {}

    def encode_residual(index: int, image: Json) -> Json | None:
        dtype = "<i2" if image["is_int16"] else "u1"
        values = np.frombuffer(base64.b64decode(image.pop("data")), dtype).astype("<i2")
        residual = values - previous_values.get(index, 0)
        if index in previous_values and not residual.any():
            return None
        previous_values[index], is_int16 = values, bool(np.abs(residual).max() > 127)
        residuals.append(residual.astype("<i2" if is_int16 else "i1").tobytes())
        return image | {"is_residual_int16": is_int16}

    for option, frame in frames:
        entry = _encode_frames(frame)
        images = [encode_residual(index, image) for index, image in enumerate(entry["images"])]
        entries.append(entry | {"option": option, "images": images})
    # The residuals are noise, in which a search for matches is slow and finds few.
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    parts = json.dumps(entries).encode(), b"\0", *residuals
    return b"".join([*map(compressor.compress, parts), compressor.flush()])


def _convert_to_json(value: Any) -> Any:
    """Recursively replace tensors with lists, and non-finite floats with None."""
    if isinstance(value, Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
