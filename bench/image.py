#!/usr/bin/env python3
"""Times a screenshot from a client's side of a running `sluice serve` that has a vision file: to the first
token when the image is new, and again when the next turn has it in its history.

    sluice serve -m model.gguf --mmproj mmproj.gguf &
    bench/image.py http://127.0.0.1:8080

It starts no server, and talks only to a loopback address. SLUICE_API_KEY is sent if it is set. Random weights
will do. The time includes the upload, decoding, the tower and prefill. The first image only warms up.
"""

import argparse
import base64
import json
import random
import statistics
import struct
import zlib

from serve import Client, Json

GLYPH_WIDTH, GLYPH_HEIGHT, GLYPHS = 8, 18, 64


def chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def screenshot(width: int, height: int) -> bytes:
    """Lines of made-up letters, in RGBA as screenshot tools write. No two are alike, so none is cached."""
    shades = [bytes([grey, grey, grey, 255]) for grey in (250, 250, 250, 250, 170, 90, 30)]
    font = [
        [b"".join(random.choices(shades, k=GLYPH_WIDTH)) for _ in range(GLYPH_HEIGHT)] for _ in range(GLYPHS)
    ]
    rows = []
    for _ in range(0, height, GLYPH_HEIGHT):
        line = random.choices(font, k=random.randint(1, max(width // GLYPH_WIDTH, 1)))
        for y in range(GLYPH_HEIGHT):
            pixels = b"".join(glyph[y] for glyph in line) + shades[0] * width
            rows.append(b"\0" + pixels[: 4 * width])
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(rows[:height]), 3))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def measure_once(client: Client, png: bytes) -> Json:
    url = "data:image/png;base64," + base64.b64encode(png).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    history: list[Json] = [{"role": "user", "content": parts}]
    fresh = client.time_reply(history, 1)
    history += [{"role": "assistant", "content": fresh.text}, {"role": "user", "content": "Go on."}]
    again = client.time_reply(history, 1)
    return {
        "png_bytes": len(png),
        "prompt_tokens": fresh.usage["prompt_tokens"],
        "cached_tokens": again.usage["prompt_tokens_details"]["cached_tokens"],
        "fresh_ms": 1000 * (fresh.arrivals[0] - fresh.sent),
        "cached_ms": 1000 * (again.arrivals[0] - again.sent),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--width", type=int, default=1920)
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--repeats", type=int, default=5, help="each figure is the median of so many (5)")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if min(options.width, options.height, options.repeats) < 1:
        parser.error("the sizes and --repeats must be at least 1")

    client = Client(options.url)
    runs = [
        measure_once(client, screenshot(options.width, options.height)) for _ in range(options.repeats + 1)
    ]
    figures: Json = {"width": options.width, "height": options.height, "warm_up_ms": runs[0]["fresh_ms"]}
    figures |= {name: statistics.median_low(run[name] for run in runs[1:]) for name in runs[0]}
    report = (
        "image   a PNG of {width} x {height} in {png_bytes} bytes, in a prompt of {prompt_tokens} tokens\n"
        "fresh   {fresh_ms:.1f} ms to the first token; {warm_up_ms:.1f} for the warm-up\n"
        "cached  {cached_ms:.1f} ms, in the next turn, with {cached_tokens} tokens from the prefix cache"
    )
    print(json.dumps(figures) if options.json else report.format(**figures))


if __name__ == "__main__":
    main()
