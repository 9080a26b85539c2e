"""The runs behind every published speed, and llama.cpp's figures for the same work. Data only."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Model:
    """What `sluice synth` writes. 0 means all layers, and no folding."""

    like: str
    layers: int = 0
    fold: int = 0
    on_disk: bool = False  # it is read while the clock runs, so its folder matters


@dataclass(frozen=True)
class Run:
    """One `sluice bench`. With budgets it is meant to stream; with None, to be resident."""

    name: str
    title: str
    model: Model
    budgets: tuple[str, ...] | None = None
    prefill: tuple[int, ...] = (4096,)
    depths: tuple[int, ...] = (0,)
    decode: int = 128
    repeats: int = 5
    traced: bool = False  # expert ids come from a routing trace, and are otherwise uniform
    options: tuple[str, ...] = ()
    peer_depths: tuple[int, ...] = ()  # where llama.cpp can take a turn on the same file, unfolded


TRACE_WARM_STEPS = 1431  # the trace's training requests; the others are timed

FLASH = Model("GLM-5.3-Flash-UD-Q2_K_XL", fold=2)
GLM52 = Model("GLM-5.2-IQ2_XXS", fold=2)
VRAM_24G = ("--vram", "24G")
NO_DISK = ("--no-ssd-streaming",)  # with too little RAM, refuse rather than measure something else
UNIFIED = ("--unified", "121G")


def resident_flash(name: str, title: str, layers: int = 0) -> Run:
    model, depths = replace(FLASH, layers=layers), (0, 32768, 131072)
    return Run(name, title, model, prefill=(512, 4096), depths=depths, peer_depths=depths[:2])


def from_disk(name: str, title: str, like: str, budgets: tuple[str, ...], traced: bool) -> Run:
    return Run(name, title, Model(like, fold=4, on_disk=True), budgets, decode=32, repeats=3, traced=traced)


def varied(run: Run, name: str, title: str, *options: str, traced: bool = False) -> Run:
    """Decode alone, at depth 0."""
    named = replace(run, name=f"{run.name}-{name}", title=f"{run.title}, {title}", options=options)
    return replace(named, prefill=(0,), depths=(0,), peer_depths=(), traced=traced or run.traced)


def with_and_without_offload(run: Run) -> tuple[Run, Run]:
    return run, replace(
        varied(run, "no-offload", "no CPU offload", "--cpu-experts", "off"), prefill=run.prefill
    )


RESIDENT = resident_flash("flash", "Flash")
PROMPTS = (32, 256, 4096)  # CPU offload joins in the first two
ON_24G = Run("flash-24g", "Flash, 24 GiB VRAM + RAM", FLASH, VRAM_24G + NO_DISK, PROMPTS)
IN_RAM = Run("glm52-ram", "GLM-5.2 IQ2_XXS, VRAM + RAM", GLM52, NO_DISK, PROMPTS)
THREE_TIERS = (*VRAM_24G, "--ram", "48G")

# Neighbours with the same model share one file.
RUNS = (
    RESIDENT,
    Run("flash-256k", "Flash", FLASH, depths=(262144,)),
    varied(RESIDENT, "4-users", "4 users", "--parallel", "4"),
    varied(RESIDENT, "16-users", "16 users", "--parallel", "16"),
    varied(RESIDENT, "drafts", "3 drafts", "--draft", "3"),
    varied(RESIDENT, "drafts-trace", "3 drafts (a projection)", "--draft", "3", traced=True),
    varied(RESIDENT, "auto", "automatic drafts", "--draft", "auto"),
    *with_and_without_offload(ON_24G),
    *with_and_without_offload(varied(ON_24G, "trace", "a projection", traced=True)),
    varied(ON_24G, "auto", "automatic drafts", "--draft", "auto"),
    Run("glm52-48", "GLM-5.2 IQ2_XXS, 48 layers", replace(GLM52, layers=48), depths=(0, 32768)),
    *with_and_without_offload(IN_RAM),
    *with_and_without_offload(replace(IN_RAM, name="glm52-ram-trace", prefill=(0,), traced=True)),
    *with_and_without_offload(
        from_disk("flash-disk", "Flash, 24 GiB VRAM + 48 GiB RAM + disk", FLASH.like, THREE_TIERS, False)
    ),
    from_disk("glm52-unified", "GLM-5.2 IQ2_XXS, 121 GiB unified + disk", GLM52.like, UNIFIED, True),
    from_disk("glm52-q2k-unified", "GLM-5.2 Q2_K, 121 GiB unified + disk", "GLM-5.2-Q2_K", UNIFIED, True),
)

# These take a moment on any device, and try out the script. They run only when named.
TINY = Run(
    "tiny",
    "Tiny Flash",
    Model("tiny-flash"),
    prefill=(17, 32),
    depths=(0, 32),
    decode=2,
    repeats=1,
    peer_depths=(0,),
)
TRIALS = (
    TINY,
    Run(
        "tiny-streamed", "Tiny Flash, streamed", TINY.model, ("--ssd-streaming",), (32,), decode=2, repeats=1
    ),
    varied(TINY, "drafts", "2 users, 2 drafts", "--parallel", "2", "--draft", "2"),
)

PEER = "llama.cpp"
PEER_VERSION = "v0.9.0"
PEER_CARD = "H200"
PEER_DATE = "2026-12-25"
PEER_OPTIONS = ("-ngl", "99", "-fa", "on", "-b", "4096", "-ub", "4096")
PEER_COMMAND = f"llama-bench -m MODEL {' '.join(PEER_OPTIONS)} -t 16 -p 4096 -n 128"


@dataclass(frozen=True)
class PeerFigure:
    """The mean of two or three runs on the same tensor table, with random weights."""

    run: str
    prefill: int  # the prompt's tokens, or 0 for decode
    depth: int
    tok_s: float | None  # None if it was not measured
    how: str = ""  # what differs from PEER_COMMAND
    patched: bool = False


PEER_PATCH = "patched so that layers can share expert bytes in the file, and to take an expert cache's size"
PEER_FIGURES = (
    PeerFigure("flash", 0, 0, 70.7),
    PeerFigure("flash", 0, 32768, 66.1, "`-d 32768`"),
    PeerFigure("flash", 0, 131072, None),
    PeerFigure("flash", 512, 0, 810, "`-ub 512`, so 4,096 tokens in steps of 512"),
    PeerFigure("flash", 4096, 0, 2100),
    PeerFigure("flash", 4096, 32768, 1682, "`-d 32768`"),
    PeerFigure(
        "flash-24g", 0, 0, 17.6, "`-ncmoe 45 -lm none`, a 12,000 MiB expert cache with 23% hits", True
    ),
    PeerFigure("flash-24g", 4096, 0, 1153, "`-ncmoe 40 -lm none`", True),
    PeerFigure("glm52-48", 0, 0, 70.8, "`-lm none`", True),
    PeerFigure("glm52-48", 0, 32768, 62.0, "`-lm none -d 32768`", True),
    PeerFigure("glm52-48", 4096, 0, 1615, "`-lm none`", True),
    PeerFigure("glm52-48", 4096, 32768, 1279, "`-lm none -d 32768`", True),
    PeerFigure("glm52-ram", 0, 0, 6.3, "`-ncmoe 32 -lm none -n 32`; its expert cache was not tried", True),
    PeerFigure("glm52-ram", 4096, 0, 736, "`-ncmoe 32 -lm none`", True),
)
