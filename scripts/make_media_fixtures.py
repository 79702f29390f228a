#!/usr/bin/env python3
"""Writes what Pillow and Transformers' processors make of pictures that are drawn here into fixtures/media/.

- `decoding.json` has small files of each kind, and their pixels as vLLM reads them: upright, and laid over white.
- `processors.json` has the text, the tokens and a checksum of the crops that each processor makes of pictures of many
  sizes. The script also prints how far Transformers' PIL backend is from those, which come from its default backend.

Needs torch, torchvision, pillow, num2words, Transformers 5 and the tokenizers in fixtures/pictures/.
"""

import base64
import io
import json
import re
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy
import transformers
from PIL import Image, ImageOps

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
SIZES = [(1, 1), (7, 3), (30, 30), (42, 70), (97, 61), (61, 97), (64, 48), (333, 100), (2, 400), (600, 3), (211, 307)]
TILES = {"size": {"longest_edge": 90}, "max_image_size": {"longest_edge": 24}}
QWEN = {"patch_size": 2, "merge_size": 2, "min_pixels": 200, "max_pixels": 5000}
GEMMA3 = {"size": {"height": 32, "width": 32}}
PAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20, "pan_and_scan_max_num_crops": 3}
PAN_RATIO = {"pan_and_scan_min_ratio_to_activate": 1.55}
Fields = dict[str, Any]
# A case has a folder, the class and the fields of its image processor, those of its processor, the options of a
# request, and the pictures' sizes. The last five have the fields of published models.
CASES: list[tuple[str, str, Fields, Fields, Fields, list[tuple[int, int]]]] = [
    ("idefics3", "Idefics3", TILES, {"image_seq_len": 9}, {}, SIZES),
    ("smolvlm", "SmolVLM", TILES, {"image_seq_len": 4}, {"do_image_splitting": False}, SIZES[3:7]),
    ("smolvlm", "SmolVLM", TILES, {"image_seq_len": 4}, {"size": {"longest_edge": 23}}, SIZES[2:6]),
    ("qwen2_5_vl", "Qwen2VL", QWEN, {}, {}, SIZES),
    ("qwen3_vl", "Qwen2VL", QWEN, {}, {"size": {"shortest_edge": 300, "longest_edge": 400}}, SIZES),
    ("gemma3", "Gemma3", GEMMA3, {"image_seq_length": 4}, {}, SIZES[:6]),
    ("gemma3", "Gemma3", GEMMA3, {"image_seq_length": 4}, PAN | PAN_RATIO, SIZES),
    ("gemma4-clipped", "Gemma4", {"patch_size": 2, "max_soft_tokens": 140}, {}, {"max_soft_tokens": 70}, SIZES),
    (
        "idefics3",
        "Idefics3",
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
        {"image_seq_len": 64},
        {},
        [(640, 427)],
    ),
    ("qwen2_5_vl", "Qwen2VL", {"min_pixels": 3136, "max_pixels": 12845056}, {}, {}, [(640, 427)]),
    ("gemma3", "Gemma3", {"size": {"height": 896, "width": 896}}, {"image_seq_length": 256}, {}, [(640, 427)]),
    ("gemma4-clipped", "Gemma4", {}, {}, {}, [(640, 427)]),
    ("gemma4_unified", "Gemma4Unified", {}, {}, {}, [(427, 640)]),
]


def draw(width: int, height: int) -> Any:
    """Draws ramps and hard edges. The Rust tests draw the same."""
    y, x = numpy.mgrid[:height, :width]
    return Image.fromarray(numpy.stack([x * 7 + y * 3, (x // 5 + y // 3) % 2 * 255, x * y], -1).astype(numpy.uint8))


def saved(picture: Any, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def deep_png(samples: Any, colour_type: int) -> bytes:
    """Writes a PNG of sixteen bits, which Pillow does only for grey."""
    header = struct.pack(">IIBBBBB", samples.shape[1], samples.shape[0], 16, colour_type, 0, 0, 0)
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in samples)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def files() -> dict[str, bytes]:
    rgb = draw(21, 18)
    rgba = rgb.copy()
    rgba.putalpha(Image.linear_gradient("L").resize(rgb.size))
    palette = rgb.quantize(50)
    deep = numpy.asarray(rgba).astype(numpy.uint16) * 256 + 200
    animation = {"save_all": True, "append_images": [ImageOps.flip(rgb)]}

    def exif(orientation: int) -> bytes:
        tags = Image.Exif()
        tags[0x0112] = orientation
        return bytes(tags.tobytes())

    jpeg = saved(rgb, "JPEG")
    return {
        **{f"{mode}.png": saved(rgba.convert(mode), "PNG") for mode in ["RGB", "RGBA", "L", "LA", "1"]},
        **{f"turned-{turn}.png": saved(rgb.crop((0, 0, 7, 4)), "PNG", exif=exif(turn)) for turn in range(2, 9)},
        **{f"{mode}.jpg": saved(rgb.convert(mode), "JPEG") for mode in ["L", "CMYK"]},
        **{f"subsampling-{level}.jpg": saved(rgb, "JPEG", subsampling=level) for level in range(3)},
        "palette.png": saved(palette, "PNG", transparency=3),
        "colour-key.png": saved(rgb, "PNG", transparency=(0, 0, 0)),
        "RGB16.png": deep_png(deep[..., :3], 2),
        "RGBA16.png": deep_png(deep, 6),
        "L16.png": deep_png(deep[..., 0], 0),
        "animated.png": saved(rgb, "PNG", **animation),
        "progressive.jpg": saved(rgb, "JPEG", progressive=True),
        "restarts.jpg": saved(rgb, "JPEG", restart_marker_blocks=1),
        "untransformed.jpg": saved(rgb, "JPEG", keep_rgb=True),
        "stray-bytes.jpg": jpeg[:20] + bytes(8) + jpeg[20:] + b"a camera's trailer",
        "turned.jpg": saved(rgb, "JPEG", exif=exif(6)),
        "lossless.webp": saved(rgba, "WEBP", lossless=True),
        "lossy.webp": saved(rgba, "WEBP"),
        "turned.webp": saved(rgb, "WEBP", exif=exif(8)),
        "animated.webp": saved(rgb, "WEBP", lossless=True, **animation),
        "transparent.gif": saved(palette, "GIF", transparency=3),
        "animated.gif": saved(rgb, "GIF", **animation),
    }


def decoded(name: str, file: bytes) -> Fields:
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if picture.mode == "I;16":
        # Pillow would clip these values to 255, which leaves a white picture.
        picture = Image.fromarray((numpy.asarray(picture) >> 8).astype(numpy.uint8))
    picture = picture.convert("RGBA")
    flat = Image.new("RGB", picture.size, "white")
    flat.paste(picture, mask=picture)
    encoded = {key: base64.b64encode(data).decode() for key, data in [("file", file), ("pixels", flat.tobytes())]}
    return {"name": name, "size": flat.size, **encoded}


def crops(processor: Any, outputs: Any) -> Any:
    """Puts a processor's values back into crops, with the colours last."""
    values = numpy.asarray(outputs["pixel_values"])
    if "image_grid_thw" in outputs:
        patch, merge = processor.patch_size, processor.merge_size
        rows, columns = (int(side) // merge for side in outputs["image_grid_thw"][0][1:])
        patches = values.reshape(rows, columns, merge, merge, 3, -1, patch, patch)[:, :, :, :, :, 0]
        return patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(1, rows * merge * patch, -1, 3)
    if "image_position_ids" in outputs:
        columns, rows = numpy.asarray(outputs["image_position_ids"])[0].max(0) + 1
        patch = round((values.shape[-1] / 3) ** 0.5)
        patches = values[0, : rows * columns].reshape(rows, columns, patch, patch, 3)
        return patches.transpose(0, 2, 1, 3, 4).reshape(1, rows * patch, -1, 3)
    return values.reshape(-1, *values.shape[-3:]).transpose(0, 2, 3, 1)


def processed(folder: str, name: str, fields: Fields, outer: Fields, options: Fields, sizes: Any) -> Fields:
    processor = transformers.AutoProcessor.from_pretrained(FIXTURES / "pictures" / folder, **outer)
    inner = processor.image_processor = getattr(transformers, f"{name}ImageProcessor")(**fields)
    pil = getattr(transformers, f"{name}ImageProcessorPil", None)
    placeholder = getattr(processor.tokenizer, "image_token", processor.image_token)
    run = f"(?:{re.escape(placeholder)})+"
    given = options | {"return_tensors": "np"} | ({"return_row_col_info": True} if "max_image_size" in fields else {})
    raw = given | {"do_rescale": False, "do_normalize": False}
    pictures = []
    for size in sizes:
        outputs = inner([draw(*size)], **raw)
        text = processor.replace_image_token(outputs, 0)
        pixels = crops(inner, outputs).astype(numpy.uint8)
        tokens = [len(found) // len(placeholder) for found in re.findall(run, text)]
        pictures.append([size, re.sub(run, placeholder, text), tokens, pixels.shape, zlib.crc32(pixels.tobytes())])
        if pil and len(sizes) == 1:
            gaps = abs(crops(inner, pil(**fields)([draw(*size)], **raw)).astype(int) - pixels)
            print(f"{name}: with PIL {(gaps > 0).mean():.2%} of values differ, by at most {gaps.max()}")
    flat = crops(inner, inner([Image.new("RGB", (9, 9), (10, 100, 250))], **given))[0, 0, 0].tolist()
    files = {"preprocessor": {"image_processor_type": f"{name}ImageProcessor", **fields}, "processor": outer}
    return {**files, "options": options, "flat": flat, "pictures": pictures}


def write(name: str, items: list[Fields]) -> None:
    (FIXTURES / "media").mkdir(exist_ok=True)
    (FIXTURES / "media" / name).write_text("[\n" + ",\n".join(map(json.dumps, items)) + "\n]\n")


if __name__ == "__main__":
    write("decoding.json", [decoded(name, file) for name, file in files().items()])
    write("processors.json", [processed(*case) for case in CASES])
