"""llama.cpp's throughput, from a copy of its source that was built in the folder `build`."""

import json
import os
import subprocess
import sys
from pathlib import Path

TYPES = "f16", "bf16"
# Its own converter, told to write no vocabulary and no MTP layer, which random checkpoints lack.
_CONVERT = """
import convert_hf_to_gguf as converter

find = converter.get_model_class

def set_vocab(self):
    self.gguf_writer.add_tokenizer_model("none")
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

def without_vocabulary(*args, **keywords):
    found = find(*args, **keywords)
    found.set_vocab, found.no_mtp = set_vocab, True
    return found

converter.get_model_class = without_vocabulary
converter.main()
"""


def convert(source: Path, checkpoint: Path, type: str, folder: Path) -> Path:
    file = folder / f"{type}.gguf"
    arguments = checkpoint.resolve(), "--outtype", type, "--outfile", file.resolve()
    _run(source, sys.executable, "-c", _CONVERT, *arguments)
    return file


def seconds(source: Path, model: Path, batch: int, prompt: int, output: int) -> float:
    """By its own clock, with flash attention. It samples no token."""
    command = ["build/bin/llama-batched-bench", "--model", model, "--output-format", "jsonl"]
    command += ["-npl", batch, "-npp", prompt, "-ntg", max(output - 1, 1), "--flash-attn", "on"]
    command += ["--ctx-size", batch * (prompt + output + 256), "--threads", os.cpu_count()]
    # Now and then it exits before its logging thread has written the result.
    times = json.loads(_run(source, *command) or _run(source, *command) or _run(source, *command))
    return times["t" if output > 1 else "t_pp"]


def _run(source: Path, *command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=source)
    if done.returncode:
        raise RuntimeError(f"llama.cpp failed: {done.stderr[-1000:]}")
    return done.stdout
