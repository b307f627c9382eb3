"""Files as people have them, as the pixels and samples that processors expect."""

import io
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from headrace.core.arrays import Floats
from headrace.core.errors import RequestError

MAX_PIXELS = 2**26
MAX_SECONDS = 3600
_MAX_VIDEO_PIXELS = 2**28  # of all the frames that are kept
# Pillow would hand EPS to Ghostscript, and FFmpeg would follow a playlist to other files or hosts.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
_CONTAINERS = "wav,mp3,flac,ogg,aac,aiff,mov,matroska,avi,mpegts,gif"
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told not to.
_LENIENT: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
)
_QUIET_S = 0.1  # the stretch whose loudness decides where a recording is cut


@dataclass(frozen=True, eq=False)
class Video:
    frames: NDArray[np.uint8]  # [frames, height, width, 3]
    indexes: list[int]  # of those among all the file's frames
    total_frames: int
    fps: float


def decode_image(data: bytes) -> Image.Image:
    """Upright RGB, over white where it is transparent. Of an animation, the first frame."""
    try:
        opened = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
    except UnidentifiedImageError:
        raise RequestError(f"it is not one of {', '.join(_IMAGE_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise _too_many_pixels() from None
    if opened.width * opened.height > MAX_PIXELS:
        raise _too_many_pixels()
    image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white
        levels = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode != "F" else 1 if levels.max() <= 1 else 255
        levels *= 255 / white
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode_video(data: bytes, fps: float, max_frames: int) -> Video:
    """Frames spread evenly over the whole video: `fps` a second, or fewer to keep the limits."""
    with _open(data) as container:
        stream = _first(container.streams.video, "video")
        # Headers often lack the count, and packets can be counted without decoding them.
        total = sum(1 for packet in container.demux(stream) if packet.size)
        rate = float(stream.average_rate or stream.guessed_rate or 24)
        width, height = stream.width, stream.height
    if width * height > MAX_PIXELS:
        raise _too_many_pixels()
    _check_duration(total / rate)
    room = _MAX_VIDEO_PIXELS // max(width * height, 1)
    count = min(max(round(total / rate * fps), 2), max_frames, room, total)
    wanted = set(np.linspace(0, total - 1, count).round().astype(int).tolist())
    frames = {}
    with _open(data) as container:
        for index, frame in enumerate(container.decode(video=0)):
            if index in wanted:
                pixels = frame.to_ndarray(format="rgb24", width=width, height=height)
                frames[index] = np.rot90(pixels, round(frame.rotation / 90))
    if not frames:
        raise RequestError("it has no frames")
    indexes = list(frames) * (2 if len(frames) == 1 else 1)  # some models take frames in pairs
    return Video(np.stack([frames[index] for index in indexes]), indexes, total, rate)


def decode_audio(data: bytes, rate: int) -> Floats:
    """The mean of its channels, at that many samples a second."""
    resampler = av.AudioResampler("fltp", rate=rate)
    parts: list[Floats] = []
    samples = 0
    with _open(data) as container:
        for frame in container.decode(_first(container.streams.audio, "audio")):
            samples += frame.samples
            _check_duration(samples / frame.sample_rate)
            parts += [part.to_ndarray().mean(0) for part in resampler.resample(frame)]
    if not samples:
        raise RequestError("it has no sound")
    parts += [part.to_ndarray().mean(0) for part in resampler.resample(None)]
    return np.nan_to_num(np.concatenate(parts), posinf=1, neginf=-1)


def split_at_pauses(samples: Floats, rate: int, longest: int) -> list[range]:
    """Clips of at most `longest` samples, each cut at the quietest moment of its last quarter."""
    clips, start, width = [], 0, int(_QUIET_S * rate)
    while len(samples) - start > longest:
        earliest = start + longest * 3 // 4
        energy = np.square(samples[earliest : start + longest], dtype=np.float64).cumsum()
        end = earliest + int((energy[width:] - energy[:-width]).argmin()) + width // 2
        clips.append(range(start, end))
        start = end
    return [*clips, range(start, len(samples))]


def _open(data: bytes) -> Any:
    try:
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        return av.open(io.BytesIO(data), "r", container_options=options, **_LENIENT)
    except av.FFmpegError:
        raise RequestError(
            "it is not one of WAV, MP3, FLAC, Ogg, AAC, AIFF, MP4, MOV, WebM, MKV, AVI, TS, GIF"
        ) from None


def _first(streams: Any, kind: str) -> Any:
    if not streams:
        raise RequestError(f"it holds no {kind}")
    return streams[0]


def _too_many_pixels() -> RequestError:
    return RequestError(f"it may have at most {MAX_PIXELS} pixels")


def _check_duration(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise RequestError(f"it may last at most {MAX_SECONDS} s")
