"""From a new item with attachments on a local board to its prompt."""

import random
import time
from io import BytesIO

from PIL import Image, ImageDraw

from runtime.domain.rules.attachments import MAX_SESSION_IMAGES
from tests.benchmarks.fixtures import Scratch, generate_source, measure_seconds
from tests.benchmarks.meter import MeteredFleet
from tests.benchmarks.turns import wait_for_turn


def _encode_image(image, image_format):
    image.save(output := BytesIO(), image_format)
    return output.getvalue()


def _build_screenshot(rng):
    image = Image.new("RGBA", (2880, 1800), "white")
    for left in (40, 1500):
        ImageDraw.Draw(image).text((left, 40), generate_source(rng, 55), "navy", font_size=26)
    return _encode_image(image, "PNG")


def _build_photo(rng):
    noise = Image.frombytes("RGB", (504, 378), rng.randbytes(504 * 378 * 3))
    return _encode_image(noise.resize((4032, 3024)), "JPEG")


def _read_directly(paths):
    """Read each file, and decode the images that a prompt can have."""
    for index, path in enumerate(paths):
        content = path.read_bytes()
        if path.suffix != ".log" and index < MAX_SESSION_IMAGES:
            Image.open(BytesIO(content)).load()


def benchmark_attachments(scale):
    size, rng = 2 * scale, random.Random(scale)
    kinds = {
        "screenshots of 2880 x 1800": ("png", _build_screenshot(rng)),
        "photos of 12 megapixels": ("jpg", _build_photo(rng)),
        "logs of 4 MB": ("log", (generate_source(rng, 1000).encode() * 200)[: 4 * 10**6]),
    }
    with Scratch("wait") as scratch:
        (scratch.board / "files").mkdir()
        fleet = MeteredFleet(scratch).launch_process().wait_until_ready()
        scratch.write_item(10)  # the first run imports the agent's SDK
        wait_for_turn(scratch, 1)
        for number, (kind, (suffix, content)) in enumerate(kinds.items(), 2):
            paths = [scratch.board / f"files/{index}.{suffix}" for index in range(size)]
            for path in paths:
                path.write_bytes(content)
            floor, _ = measure_seconds(_read_directly, paths)
            fleet.reset_cost()
            start_time = time.time()
            scratch.write_item(10 + number, extra_text="".join(f"![](files/{path.name})\n" for path in paths))
            turn = wait_for_turn(scratch, number)
            assert turn.image_count == (0 if suffix == "log" else min(size, MAX_SESSION_IMAGES))
            yield fleet.measure_cost(
                f"New item to prompt, with {kind}", size, seconds=turn.at - start_time, floor=floor
            )
