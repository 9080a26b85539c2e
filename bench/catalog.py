"""The runs and the machines behind every published speed. Data only."""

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
    """One `sluice bench`, or with a client one `sluice serve`.

    With budgets it is meant to stream; with None, to be resident.
    """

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
    client: tuple[str, ...] = ()  # a script of this folder that takes a URL and prints JSON, and its options
    rows: tuple[tuple[str, str], ...] = ()  # what the client measures, and how to write that from its JSON
    tower: str = ""  # the vision file that `sluice synth` writes for the server


@dataclass(frozen=True)
class Machine:
    """One that the README gives figures for, from `sluice plan` with these options."""

    title: str
    options: tuple[str, ...]


TRACE_WARM_STEPS = 1431  # the trace's training requests; the others are timed

FLASH = Model("GLM-5.3-Flash-UD-Q2_K_XL", fold=2)
GLM52 = Model("GLM-5.2-IQ2_XXS", fold=2)
DEEPSEEK = Model("DeepSeek-V4-Flash-Q2", fold=2)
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
AGENT = Run(
    "flash-agent",
    "Flash",
    FLASH,
    client=("agent.py", "--reply", "60"),
    rows=(
        ("An agent's 20 turns, after 12,000 tokens of instructions", "{wall_seconds:.1f} s"),
        ("Its median wait for a turn's first token", "{median_first_token_ms:.0f} ms"),
    ),
)
SHARED = replace(
    AGENT,
    name="flash-shared",
    options=("-c", "36864", "--parallel", "2", "--draft", "0"),
    client=("serve.py", "--repeats", "3", "--json"),
    rows=(
        ("Decode, as the client sees it", "{decode_tok_s:.0f} tok/s"),
        ("One user's longest wait for a token, while another's 32,768 are read", "{longest_gap_ms:.0f} ms"),
    ),
)
SCHEMA = replace(
    AGENT,
    name="flash-schema",
    options=("-c", "4096", "--parallel", "16", "--draft", "0"),
    client=("structured.py", "--json"),
    rows=(
        ("Decode held to a JSON schema, as a share of free decode", "{runs[0][ratio]:.1%}"),
        ("The same for 16 users, whose replies are alike and may share experts", "{runs[1][ratio]:.0%}"),
    ),
)
USERS = replace(
    AGENT,
    name="flash-served-users",
    options=("-c", "1024", "--parallel", "64", "--draft", "0"),
    client=("users.py", "--decode", "32", "--json"),
    rows=(
        ("Decode for 16 users, in all", "{runs[1][free_tok_s]:,.0f} tok/s"),
        ("Decode for 64 users, in all", "{runs[2][free_tok_s]:,.0f} tok/s"),
        ("Decode with five logprobs, as a share of plain decode", "{runs[0][ratio]:.0%}"),
        ("The same for 16 users", "{runs[1][ratio]:.0%}"),
    ),
)
IMAGE = replace(
    AGENT,
    name="flash-image",
    options=("-c", "8192"),
    client=("image.py", "--json"),
    rows=(
        ("The first token after a PNG of 1920 x 1080", "{fresh_ms:.0f} ms"),
        ("Of that, the vision tower", "{encode_ms:.0f} ms"),
        ("The first token of the next turn, from the prefix cache", "{cached_ms:.0f} ms"),
    ),
    tower="vision",
)
IMAGE_ON_24G = replace(
    IMAGE,
    name="flash-24g-image",
    budgets=VRAM_24G + NO_DISK,
    client=(*IMAGE.client, "--repeats", "3"),
    rows=(
        ("The first token after that PNG, with 24 GiB of VRAM", "{fresh_ms:,.0f} ms"),
        ("Of that, the vision tower, which is copied from RAM", "{encode_ms:.0f} ms"),
    ),
)


def other_tower(block_type: str) -> Run:
    return replace(
        IMAGE,
        name=f"flash-image-{block_type.lower()}",
        client=(*IMAGE.client, "--repeats", "3"),
        rows=((f"The vision tower in {block_type}, in place of F16", "{encode_ms:.0f} ms"),),
        tower=f"vision-{block_type}",
    )


# Neighbours with the same model share one file.
RUNS = (
    RESIDENT,
    Run("flash-short", "Flash", FLASH, prefill=(24, 128), decode=0, peer_depths=(0,)),
    Run("flash-256k", "Flash", FLASH, depths=(262144,)),
    varied(RESIDENT, "4-users", "4 users", "--parallel", "4"),
    varied(RESIDENT, "16-users", "16 users", "--parallel", "16"),
    replace(varied(RESIDENT, "64-users", "64 users", "--parallel", "64"), decode=32),
    varied(RESIDENT, "drafts", "3 drafts", "--draft", "3"),
    varied(RESIDENT, "drafts-trace", "3 drafts (a projection)", "--draft", "3", traced=True),
    varied(RESIDENT, "auto", "automatic drafts", "--draft", "auto"),
    AGENT,
    SHARED,
    USERS,
    SCHEMA,
    IMAGE,
    IMAGE_ON_24G,
    other_tower("BF16"),
    other_tower("Q8_0"),
    *with_and_without_offload(ON_24G),
    replace(ON_24G, name="flash-24g-300", prefill=(300, 600), decode=0),
    *with_and_without_offload(varied(ON_24G, "trace", "a projection", traced=True)),
    varied(ON_24G, "auto", "automatic drafts", "--draft", "auto"),
    Run("deepseek", "DeepSeek V4 Flash", DEEPSEEK, prefill=(512, 4096), depths=(0, 32768), peer_depths=(0,)),
    Run("deepseek-24g", "DeepSeek V4 Flash, 24 GiB VRAM + RAM", DEEPSEEK, VRAM_24G + NO_DISK),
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
    Run(
        "tiny-served",
        TINY.title,
        TINY.model,
        client=("serve.py", "--prefix", "100", "--new", "20", "--decode", "4", "--repeats", "1", "--json"),
        rows=(("A reply", "{decode_tokens} tokens"),),
    ),
    Run(
        "tiny-image",
        TINY.title,
        TINY.model,
        ("--ssd-streaming",),
        client=("image.py", "--width", "112", "--height", "112", "--repeats", "1", "--json"),
        rows=(("An image", "{width} pixels wide"), ("Its tower", "{encode_ms:.1f}")),
        tower="vision-tiny",
    ),
)

# The README's table. A column has its heading, its model, and the run that measures it on a large GPU.
HEADLINE_MODELS = (
    ("GLM-5.3-Flash, 101 GiB", FLASH, "flash"),
    ("DeepSeek V4 Flash, 81 GiB", DEEPSEEK, "deepseek"),
    ("GLM-5.2 or 5.3, 197 GiB", GLM52, "glm52-ram"),
)
MACHINES = (
    Machine("DGX Spark", UNIFIED),
    Machine("Two DGX Sparks", (*UNIFIED, "--nodes", "2")),
    Machine("PC with a 24 GB card and 128 GB of RAM", (*VRAM_24G, "--ram", "120G", "-c", "8192")),
)

# The columns of the table of stages: a heading, the run, the prompt's tokens or 0 for decode, and the depth.
PROFILES = (
    ("Decode", "flash", 0, 0),
    ("At depth 131,072", "flash", 0, 131072),
    ("4 users", "flash-4-users", 0, 0),
    ("16 users", "flash-16-users", 0, 0),
    ("64 users", "flash-64-users", 0, 0),
    ("Prefill of 4,096", "flash", 4096, 0),
)

PEER = "llama.cpp"
PEER_OPTIONS = ("-ngl", "99", "-fa", "on", "-b", "4096", "-ub", "4096")
