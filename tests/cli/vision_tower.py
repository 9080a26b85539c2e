"""A small random vision tower: its files in each dialect, and its embeddings by plain NumPy in float64."""

import math
import struct
import zlib

import numpy as np

BLOCKS, HEADS, HEAD, MLP, MERGER, OUTPUT, PATCH, CLAMP = 2, 3, 64, 160, 96, 256, 14, 1.5
HIDDEN, CELL, MIN_TOKENS, MAX_TOKENS = HEADS * HEAD, 2 * PATCH, 4, 40
MEAN, DEVIATION = [0.5, 0.4, 0.3], [0.2, 0.3, 0.25]
TYPE_IDS = {"F32": 0, "F16": 1, "Q8_0": 8, "BF16": 30}

# llama.cpp's name, ds4's name, the weight's shape (slowest dimension first), and whether it has a bias.
BLOCK_TENSORS = [
    ("ln1", "norm1", (HIDDEN,), False),
    ("ln2", "norm2", (HIDDEN,), False),
    ("attn_qkv", "attn.qkv", (3 * HIDDEN, HIDDEN), True),
    ("attn_q_norm", "attn.q_norm", (HEAD,), False),
    ("attn_k_norm", "attn.k_norm", (HEAD,), False),
    ("attn_out", "attn.proj", (HIDDEN, HIDDEN), True),
    ("ffn_gate", "mlp.gate_proj", (MLP, HIDDEN), True),
    ("ffn_up", "mlp.up_proj", (MLP, HIDDEN), True),
    ("ffn_down", "mlp.down_proj", (HIDDEN, MLP), True),
]
TENSORS = [
    ("v.patch_embd", "patch_embed.proj", (HIDDEN, 3, 2, PATCH, PATCH), True),
    *(
        (f"v.blk.{n}.{name}", f"blocks.{n}.{ds4}", shape, bias)
        for n in range(BLOCKS)
        for name, ds4, shape, bias in BLOCK_TENSORS
    ),
    ("v.post_ln", "post_layernorm", (HIDDEN,), False),
    ("mm.patch_merger", "downsample", (OUTPUT, HIDDEN, 2, 2), True),
    ("mm.model.fc", "merger.proj", (OUTPUT, OUTPUT), False),
    ("mm.post_norm", "merger.post_projection_norm", (OUTPUT,), True),
    ("mm.gate", "merger.gate_proj", (MERGER, OUTPUT), False),
    ("mm.up", "merger.up_proj", (MERGER, OUTPUT), False),
    ("mm.down", "merger.down_proj", (OUTPUT, MERGER), False),
]


def random_weights(seed=0):
    """Small integers times a power of two, which every type holds exactly."""
    rng, weights = np.random.default_rng(seed), {}
    for name, _, shape, bias in TENSORS:
        values = rng.integers(-32, 33, shape)
        weights[f"{name}.weight"] = 1 + values / 128 if len(shape) == 1 else values / 256
        if bias:
            weights[f"{name}.bias"] = rng.integers(-32, 33, shape[0]) / 64
    return weights


def _encode(values, kind):
    if kind == "Q8_0":
        blocks = np.zeros(values.size // 32, [("scale", "<f2"), ("integers", "i1", 32)])
        blocks["scale"], blocks["integers"] = 1 / 256, values.reshape(-1, 32) * 256
        return blocks.tobytes()
    if kind == "BF16":
        return (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    return values.astype("<f2" if kind == "F16" else "<f4").tobytes()


def _string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def _value(value):
    if isinstance(value, str):
        return struct.pack("<I", 8) + _string(value)
    if isinstance(value, list):
        return struct.pack(f"<IIQ{len(value)}f", 9, 6, len(value), *value)
    return struct.pack("<If", 6, value) if isinstance(value, float) else struct.pack("<II", 4, value)


def _keys(dialect):
    sizes = {"block_count": BLOCKS, "embedding_length": HIDDEN, "feed_forward_length": MLP}
    sizes |= {"attention.head_count": HEADS, "patch_size": PATCH, "spatial_merge_size": 2}
    if dialect == "ds4":
        sizes |= {
            "projection_length": OUTPUT,
            "projection.feed_forward_length": MERGER,
            "swiglu_limit": CLAMP,
        }
        sizes |= {"attention.layer_norm_rms_epsilon": 1e-5, "image.mean": MEAN, "image.std": DEVIATION}
        sizes |= {"image.min_tokens": MIN_TOKENS, "image.max_tokens": MAX_TOKENS}
        prefix = architecture = "glm5-next-vision"
    else:
        sizes |= {"projection_dim": OUTPUT, "attention.layer_norm_epsilon": 1e-5}
        sizes |= {"image_mean": MEAN, "image_std": DEVIATION}
        sizes["swiglu_clamp" if dialect == "glm5v" else "swiglu_limit"] = CLAMP
        prefix, architecture = "clip.vision", "clip"
    if dialect == "glm5v":
        sizes |= {"image_min_pixels": MIN_TOKENS * CELL**2, "image_max_pixels": MAX_TOKENS * CELL**2}
    keys = {"general.architecture": architecture} | {f"{prefix}.{key}": value for key, value in sizes.items()}
    return keys if dialect == "ds4" else keys | {"clip.projector_type": dialect}


def _tensors(weights, dialect):
    if dialect == "ds4":
        names = {name: f"model.visual.{ds4}" for name, ds4, *_ in TENSORS}
        return {f"{names[key.rpartition('.')[0]]}.{key.rpartition('.')[2]}": v for key, v in weights.items()}
    kernel = weights["v.patch_embd.weight"]
    return weights | {"v.patch_embd.weight": kernel[:, :, 0], "v.patch_embd.weight.1": kernel[:, :, 1]}


def write_tower(path, weights, dialect="glm5v", kind="F16", changed_keys=None):
    keys, tensors = _keys(dialect) | (changed_keys or {}), _tensors(weights, dialect)
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)), b""
    header += b"".join(_string(key) + _value(value) for key, value in keys.items())
    for name, values in tensors.items():
        follows_file = dialect == "ds4" or values.ndim == 2 or (values.ndim == 4 and kind == "F16")
        stored = kind if follows_file else "F32"
        header += _string(name) + struct.pack(f"<I{values.ndim}Q", values.ndim, *values.shape[::-1])
        header += struct.pack("<IQ", TYPE_IDS[stored], len(data))
        data += _encode(values, stored)
        data += bytes(-len(data) % 32)
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path


def write_png(path, pixels):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + rows) + chunk(b"IEND"))
    return path


def embeddings(weights, pixels):
    """For an image that needs padding at most."""

    def linear(name, x):
        matrix = weights[f"{name}.weight"]
        return x @ matrix.reshape(len(matrix), -1).T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def mlp(prefix, x):
        gate = np.minimum(linear(f"{prefix}gate", x), CLAMP)
        return linear(
            f"{prefix}down", gate / (1 + np.exp(-gate)) * linear(f"{prefix}up", x).clip(-CLAMP, CLAMP)
        )

    canvas = np.pad(pixels, [(0, -pixels.shape[0] % CELL), (0, -pixels.shape[1] % CELL), (0, 0)])
    canvas = (canvas / 255 - MEAN) / DEVIATION
    cells = np.ndindex(canvas.shape[0] // CELL, canvas.shape[1] // CELL, 2, 2)
    places = np.array([(2 * y + dy, 2 * x + dx) for y, x, dy, dx in cells])
    patches = np.array([canvas[y : y + PATCH, x : x + PATCH].transpose(2, 0, 1) for y, x in places * PATCH])
    turns = np.exp(1j * places[:, :, None] * 1e4 ** (-np.arange(16) / 16)).reshape(-1, 32)

    def rotate(x):
        pairs = (x[..., :32] + 1j * x[..., 32:]) * turns
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = linear("v.patch_embd", np.stack([patches, patches], 2).reshape(len(places), -1))
    for block in (f"v.blk.{n}." for n in range(BLOCKS)):
        qkv = linear(block + "attn_qkv", norm(block + "ln1", x))
        q, k, v = qkv.reshape(-1, 3, HEADS, HEAD).transpose(1, 2, 0, 3)
        q, k = rotate(norm(block + "attn_q_norm", q)), rotate(norm(block + "attn_k_norm", k))
        shares = np.exp(q @ k.transpose(0, 2, 1) / 8)
        mixed = shares / shares.sum(-1, keepdims=True) @ v
        x = x + linear(block + "attn_out", mixed.transpose(1, 0, 2).reshape(-1, HIDDEN))
        x = x + mlp(block + "ffn_", norm(block + "ln2", x))

    x = norm("v.post_ln", x).reshape(-1, 4, HIDDEN).transpose(0, 2, 1).reshape(-1, 4 * HIDDEN)
    x = linear("mm.model.fc", linear("mm.patch_merger", x))
    x = norm("mm.post_norm", x - x.mean(-1, keepdims=True)) + weights["mm.post_norm.bias"]
    return mlp("mm.", x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2)
