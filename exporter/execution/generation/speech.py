"""A recording as the log-mel features that Whisper's encoder takes."""

from __future__ import annotations

import struct
import warnings
from pathlib import Path

import numpy as np
from scipy import signal
from scipy.io import wavfile

from exporter._support.nesting import parse_json
from exporter.artifact.entries import EntriesArtifact
from exporter.artifact.generation import FEATURES_FILE
from exporter.errors import UsageError

_QUIETEST, _DECADES_KEPT = 1e-10, 8


def features_of(recording: Path, artifact: EntriesArtifact) -> np.ndarray:
    """[mel bins, frames], with silence after the end of the recording."""
    if FEATURES_FILE not in artifact.files:
        raise UsageError("the artifact cannot turn a file into this encoder's input; call generate in Python")
    config = parse_json(artifact.read(FEATURES_FILE))
    size, rate, count = config["n_fft"], config["sampling_rate"], config["n_samples"]
    sound = _read(recording, rate, count)
    padded = np.pad(np.pad(sound, (0, count - len(sound))), size // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[:: config["hop_length"]][:-1]
    power = np.abs(np.fft.rfft(frames * signal.get_window("hann", size))) ** 2
    levels = np.log10(np.maximum(power @ np.array(config["mel_filters"]), _QUIETEST)).T
    return (np.maximum(levels, levels.max() - _DECADES_KEPT) + 4) / 4


def _read(path: Path, rate: int, most: int) -> np.ndarray:
    """One channel at the rate, from -1 to 1."""
    try:
        # A program that writes to a pipe cannot know the length that the header states.
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
            own_rate, samples = wavfile.read(path)
    except (OSError, ValueError, struct.error) as error:
        raise UsageError(f"cannot read {path} as a WAV file: {error}") from None
    if not own_rate or not len(samples):
        raise UsageError(f"{path} holds no sound")
    if len(samples) * rate > most * own_rate:
        raise UsageError(
            f"{path} lasts {len(samples) / own_rate:.1f} s, and the model takes {most / rate:g} s"
        )
    sound = samples.reshape(len(samples), -1).mean(1, dtype=np.float64)
    if samples.dtype.kind in "iu":
        sound = sound / 2 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return signal.resample_poly(sound, rate, own_rate)[:most]
