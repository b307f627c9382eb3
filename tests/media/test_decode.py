"""Files as people have them."""

import io

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from headrace.core.errors import RequestError
from headrace.media import decode
from headrace.media.decode import decode_audio, decode_image, decode_video, split_at_pauses
from tests.media.tiny_media import RATE, film, noise, picture, recording, saved

RED, WHITE, GREY = (200, 30, 10), (255, 255, 255), (128, 128, 128)


def plain(mode, colour):
    return Image.new(mode, (16, 8), colour)


def paletted():
    return plain("RGB", RED).quantize(2)


FILES = {
    "alpha": (saved(plain("RGBA", (0, 0, 0, 0))), WHITE),
    "half-alpha": (saved(plain("LA", (0, 127))), GREY),
    "colour-key": (saved(plain("RGB", RED), transparency=RED), WHITE),
    "palette": (saved(paletted()), RED),
    "clear-palette": (saved(paletted(), "GIF", transparency=0), WHITE),
    "one-bit": (saved(plain("1", 1)), WHITE),
    "cmyk": (saved(plain("RGB", RED).convert("CMYK"), "JPEG", quality=100), RED),
    "progressive": (saved(plain("RGB", RED), "JPEG", quality=100, progressive=True), RED),
    "phone": (saved(plain("RGB", RED), "MPO", save_all=True, append_images=[picture(0)]), RED),
    "16-bit": (saved(plain("I;16", 128 * 257)), GREY),
    "16-bit-big-endian": (saved(plain("I;16B", 128 * 257), "TIFF"), GREY),
    "float": (saved(plain("F", 0.5), "TIFF"), GREY),
    "float-to-255": (saved(plain("F", 128), "TIFF"), GREY),
    "webp": (saved(plain("RGB", RED), "WEBP", lossless=True), RED),
    "clear-webp": (saved(plain("RGBA", (9, 9, 9, 0)), "WEBP"), WHITE),
    "avif": (saved(plain("RGB", RED), "AVIF", quality=100), RED),
    "bmp": (saved(plain("RGB", RED), "BMP"), RED),
    "animation": (saved(paletted(), "GIF", save_all=True, append_images=[plain("L", 0)]), RED),
}


@pytest.mark.parametrize("name", FILES)
def test_an_image_gets_the_colour_that_a_viewer_shows(name):
    data, colour = FILES[name]
    image = decode_image(data)
    assert (image.mode, image.size) == ("RGB", (16, 8))
    assert np.abs(np.asarray(image) - np.array(colour)).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_image_is_turned_upright(kind):
    upright = Image.new("RGB", (16, 32), "white")
    upright.paste("black", (0, 0, 16, 16))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    image = decode_image(saved(upright.rotate(90, expand=True), kind, exif=exif))
    assert np.array_equal(np.asarray(image) > 127, np.asarray(upright) > 127)


def test_images_that_are_too_large_or_would_run_a_program_are_refused():
    with pytest.raises(RequestError, match="at most 67108864 pixels"):
        decode_image(saved(Image.new("1", (8193, 8192)), compress_level=1))
    for data in (saved(picture(0), "EPS"), b"<svg/>", b""):
        with pytest.raises(RequestError, match="not one of JPEG"):
            decode_image(data)


def test_frames_are_spread_over_the_whole_video():
    pictures = [picture(seed, 8, 6) for seed in range(21)]
    data, _ = film(pictures, fps=7)
    video = decode_video(data, fps=2, max_frames=32)
    assert (video.indexes, video.total_frames, video.fps) == ([0, 4, 8, 12, 16, 20], 21, 7)
    assert np.array_equal(video.frames, np.stack(pictures)[::4])
    assert decode_video(data, fps=2, max_frames=3).indexes == [0, 10, 20]


@pytest.mark.parametrize(
    ("kind", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("gif", "gif")]
)
def test_compressed_videos_keep_their_order(kind, codec):
    with av.open(file := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream(codec, 2, width=32, height=16)
        stream.pix_fmt = "rgb8" if kind == "gif" else "yuv420p"
        for level in (0, 255, 255, 0):
            frame = av.VideoFrame.from_image(Image.new("RGB", (32, 16), (level,) * 3))
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    frames = decode_video(file.getvalue(), fps=2, max_frames=32).frames
    assert (frames.mean((1, 2, 3)) > 127).tolist() == [False, True, True, False]


def test_a_phones_video_is_turned_upright():
    upright = picture(0, 6, 8)
    data, _ = film([upright.rotate(90, expand=True)] * 2)
    one, still = 1 << 16, np.array([1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30], ">i4").tobytes()
    clockwise = np.array([0, one, 0, -one, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    before, track = data.split(b"tkhd")
    turned = before + b"tkhd" + track.replace(still, clockwise, 1)
    assert np.array_equal(decode_video(turned, 2, 32).frames[0], upright)


@pytest.mark.parametrize(
    ("kind", "codec", "rate"),
    [
        ("wav", "pcm_u8", 8000),
        ("wav", "pcm_s24le", 96000),
        ("mp3", "libmp3lame", 44100),
        ("flac", "flac", 22050),
        ("webm", "libopus", 48000),
        ("mp4", "aac", 32000),
    ],
)
def test_sound_keeps_its_pitch_and_length_and_mixes_its_channels(kind, codec, rate):
    tone = 0.8 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate).astype(np.float32)
    samples = decode_audio(recording(np.stack([0 * tone, tone]), kind, codec, rate), RATE)
    assert len(samples) == pytest.approx(RATE, rel=0.08)  # codecs pad to whole frames
    assert np.abs(np.fft.rfft(samples, RATE)).argmax() == 440
    assert samples[2000:-2000].std() == pytest.approx(0.4 / 2**0.5, rel=0.1)


def test_tags_in_an_old_encoding_do_not_matter():
    clean = recording(noise(0, 0.1))
    tagged = clean.replace(b"Lavf", b"\xe9t\xe9\xff")
    assert tagged != clean
    assert np.array_equal(decode_audio(tagged, RATE), decode_audio(clean, RATE))


def test_recordings_that_are_too_long_or_of_another_kind_are_refused(monkeypatch, tmp_path):
    sound, (video, _) = recording(noise(0, 2)), film([picture(0)] * 4)
    (tmp_path / "a.wav").write_bytes(sound)
    playlist = f"ffconcat version 1.0\nfile '{tmp_path}/a.wav'\n".encode()
    with pytest.raises(RequestError, match="not one of WAV"):
        decode_audio(playlist, RATE)
    with pytest.raises(RequestError, match="holds no audio"):
        decode_audio(video, RATE)
    with pytest.raises(RequestError, match="holds no video"):
        decode_video(sound, 2, 32)
    monkeypatch.setattr(decode, "MAX_SECONDS", 1)
    with pytest.raises(RequestError, match="at most 1 s"):
        decode_audio(sound, RATE)
    with pytest.raises(RequestError, match="at most 1 s"):
        decode_video(video, 2, 32)


def test_a_video_has_limits_on_the_pixels_of_a_frame_and_of_all_that_are_kept(monkeypatch):
    video, _ = film([picture(seed, 32, 32) for seed in range(8)])
    monkeypatch.setattr(decode, "_MAX_VIDEO_PIXELS", 3 * 32 * 32)
    assert len(decode_video(video, 1000, 32).frames) == 3
    monkeypatch.setattr(decode, "MAX_PIXELS", 32 * 32 - 1)
    with pytest.raises(RequestError, match="at most 1023 pixels"):
        decode_video(video, 2, 32)


def test_a_long_recording_is_cut_in_its_pauses_and_loses_nothing():
    samples = noise(0, 25)
    for second in (8, 17):
        samples[second * RATE :][: RATE // 5] = 0
    clips = split_at_pauses(samples, RATE, 10 * RATE)
    assert [clip.start // RATE for clip in clips] == [0, 8, 17]
    assert not any(samples[clip.start] for clip in clips[1:])
    assert np.array_equal(np.concatenate([samples[clip] for clip in clips]), samples)
