#!/usr/bin/env python3
"""Write src/formats/quant/codebooks.c from the codebook values in the `gguf` package."""

from pathlib import Path
from typing import Any

from gguf import quants

PREAMBLE = r"""/* codebooks.c - written by tools/make_codebooks.py.
 * A codebook's weights take only a few values, its levels. So an entry is listed as four hex digits
 * that hold a level's number for each weight, the first weight lowest, and the compiler expands it. */
#include "formats/quant/codebooks.h"

/* clang-format off */
/* LEVELS has a byte for each level, the first lowest. */
#define WEIGHT(code, i, bits) \
    ((LEVELS >> 8 * ((code) >> (i) * (bits) & ((1 << (bits)) - 1)) & 0xff) << 8 * (i))
#define WEIGHTS(code, i, bits) \
    (WEIGHT(code, i, bits) | WEIGHT(code, (i) + 1, bits) | \
     WEIGHT(code, (i) + 2, bits) | WEIGHT(code, (i) + 3, bits))
#define OF8(digits) (WEIGHTS(0x##digits, 0, 2) | WEIGHTS(0x##digits, 4, 2))
#define OF4(digits) ((uint32_t)WEIGHTS(0x##digits, 0, 4))
#define WOVEN(code) (((code) & 3) | ((code) >> 6 & 12) | ((code) << 2 & 48) | ((code) >> 4 & 192))
#define LOW8(digits) WOVEN(0x##digits)
#define HIGH8(digits) WOVEN(0x##digits >> 4)
#define LOW4(digits) (0x##digits & 0xff)
#define HIGH4(digits) (0x##digits >> 8)
#define ROW(E, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p) \
    E(a), E(b), E(c), E(d), E(e), E(f), E(g), E(h), E(i), E(j), E(k), E(l), E(m), E(n), E(o), E(p),
"""


def table(name: str, kind: Any) -> str:
    kind.init_grid()
    levels = list(kind.grid_map)
    entries = kind.grid.reshape(kind.grid_shape).astype(int).tolist()
    width = len(entries[0])
    codes = [sum(levels.index(w) << (16 // width * i) for i, w in enumerate(entry)) for entry in entries]
    packed = sum((level & 0xFF) << (8 * i) for i, level in enumerate(levels))
    rows = [", ".join(f"{code:04x}" for code in codes[at : at + 16]) for at in range(0, len(codes), 16)]
    halves = f"ENTRIES(LOW{width}) ENTRIES(HIGH{width})"
    return "\n".join(
        [
            f"#define LEVELS 0x{packed:x}ULL /* {', '.join(map(str, levels))} */",
            " \\\n".join(["#define ENTRIES(E)", *(f"    ROW(E, {row})" for row in rows)]),
            f"const uint{8 * width}_t codebook_{name}[] = {{ENTRIES(OF{width})}};",
            f"const uint64_t codebook_{name}_levels = LEVELS;",
            f"_Alignas(64) const uint8_t codebook_{name}_codes[] = {{{halves}}};",
            "#undef ENTRIES",
            "#undef LEVELS\n",
        ]
    )


def main() -> None:
    parts = [PREAMBLE, table("iq1", quants.IQ1_S)]
    parts += [
        table(n.lower(), getattr(quants, n)) for n in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
    ]
    parts.append(f"const int8_t codebook_iq4[16] = {{{', '.join(map(str, quants.IQ4_NL.kvalues))}}};")
    parts.append("/* clang-format on */\n")
    (Path(__file__).resolve().parent.parent / "src/formats/quant/codebooks.c").write_text("\n".join(parts))


if __name__ == "__main__":
    main()
