"""Everything the demo model knows. The lists and phrasings are model-written."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topic:
    """In the patterns, {x} is a subject and {y} its value. The first question is the usual one."""

    questions: list[str]
    reasoning: str
    answer: str
    values: dict[str, str]


def _pairs(text: str) -> dict[str, str]:
    return dict(" ".join(pair.split()).split("=") for pair in text.split(","))


CAPITALS = _pairs("""
    Albania=Tirana, Algeria=Algiers, Angola=Luanda, Argentina=Buenos Aires, Armenia=Yerevan,
    Australia=Canberra, Austria=Vienna, Azerbaijan=Baku, Bangladesh=Dhaka, Belarus=Minsk, Belgium=Brussels,
    Bhutan=Thimphu, Botswana=Gaborone, Brazil=Brasília, Bulgaria=Sofia, Cambodia=Phnom Penh, Canada=Ottawa,
    Chile=Santiago, China=Beijing, Colombia=Bogotá, Croatia=Zagreb, Cuba=Havana, Cyprus=Nicosia,
    Czechia=Prague, Denmark=Copenhagen, Ecuador=Quito, Egypt=Cairo, England=London, Estonia=Tallinn,
    Ethiopia=Addis Ababa, Fiji=Suva, Finland=Helsinki, France=Paris, Germany=Berlin, Ghana=Accra,
    Greece=Athens, Hungary=Budapest, Iceland=Reykjavík, India=New Delhi, Iran=Tehran, Iraq=Baghdad,
    Ireland=Dublin, Italy=Rome, Jamaica=Kingston, Japan=Tokyo, Jordan=Amman, Kazakhstan=Astana,
    Kenya=Nairobi, Laos=Vientiane, Latvia=Riga, Lebanon=Beirut, Libya=Tripoli, Lithuania=Vilnius,
    Madagascar=Antananarivo, Malaysia=Kuala Lumpur, Mali=Bamako, Malta=Valletta, Mexico=Mexico City,
    Mongolia=Ulaanbaatar, Morocco=Rabat, Mozambique=Maputo, Namibia=Windhoek, Nepal=Kathmandu,
    New Zealand=Wellington, Nigeria=Abuja, Norway=Oslo, Oman=Muscat, Pakistan=Islamabad, Paraguay=Asunción,
    Peru=Lima, Poland=Warsaw, Portugal=Lisbon, Qatar=Doha, Romania=Bucharest, Russia=Moscow, Rwanda=Kigali,
    Saudi Arabia=Riyadh, Scotland=Edinburgh, Senegal=Dakar, Serbia=Belgrade, Slovakia=Bratislava,
    Slovenia=Ljubljana, South Korea=Seoul, Spain=Madrid, Sweden=Stockholm, Switzerland=Bern,
    Tanzania=Dodoma, Thailand=Bangkok, Tunisia=Tunis, Turkey=Ankara, Uganda=Kampala, Ukraine=Kyiv,
    Uruguay=Montevideo, Uzbekistan=Tashkent, Venezuela=Caracas, Vietnam=Hanoi, Wales=Cardiff,
    Zambia=Lusaka, Zimbabwe=Harare, the Netherlands=Amsterdam, the Philippines=Manila,
    the United Kingdom=London, the United States=Washington
""")

SYMBOLS = _pairs("""
    hydrogen=H, helium=He, lithium=Li, beryllium=Be, boron=B, carbon=C, nitrogen=N, oxygen=O, fluorine=F,
    neon=Ne, sodium=Na, magnesium=Mg, aluminium=Al, silicon=Si, phosphorus=P, sulfur=S, chlorine=Cl,
    argon=Ar, potassium=K, calcium=Ca, titanium=Ti, chromium=Cr, manganese=Mn, iron=Fe, cobalt=Co,
    nickel=Ni, copper=Cu, zinc=Zn, bromine=Br, krypton=Kr, silver=Ag, tin=Sn, iodine=I, xenon=Xe,
    tungsten=W, platinum=Pt, gold=Au, mercury=Hg, lead=Pb, uranium=U
""")

OPPOSITES = _pairs("""
    hot=cold, big=small, fast=slow, up=down, day=night, wet=dry, early=late, full=empty, rich=poor,
    strong=weak, happy=sad, open=closed, high=low, thick=thin, true=false, north=south, east=west,
    inside=outside, clean=dirty, wide=narrow
""")

YOUNG = _pairs("""
    dog=puppy, cat=kitten, cow=calf, horse=foal, sheep=lamb, goat=kid, pig=piglet, duck=duckling,
    goose=gosling, swan=cygnet, bear=cub, lion=cub, deer=fawn, frog=tadpole, kangaroo=joey, chicken=chick
""")

CAPITAL = Topic(
    [
        "What is the capital of {x}?",
        "What's the capital of {x}?",
        "Which city is the capital of {x}?",
        "Tell me the capital of {x}.",
        "Name the capital of {x}.",
        "Capital of {x}?",
        "What is the capital city of {x}?",
        "Do you know the capital of {x}?",
    ],
    "The user asks for the capital of {x}.",
    "The capital of {x} is {y}.",
    CAPITALS,
)

TOPICS = [
    CAPITAL,
    Topic(
        ["Which country is {x} in?", "Where is {x}?", "In which country is {x}?", "What country is {x} in?"],
        "The user asks where {x} is.",
        "The city of {x} is in {y}.",
        {city: country for country, city in CAPITALS.items()},
    ),
    Topic(
        [
            "What is the chemical symbol for {x}?",
            "What is the symbol for {x}?",
            "What's the symbol of {x}?",
            "Tell me the chemical symbol of {x}.",
        ],
        "The user asks for the symbol of {x}.",
        "The chemical symbol for {x} is {y}.",
        SYMBOLS,
    ),
    Topic(
        ["What is the opposite of {x}?", "What's the opposite of {x}?", "Tell me the opposite of {x}."],
        "The user asks for the opposite of {x}.",
        "The opposite of {x} is {y}.",
        OPPOSITES | {y: x for x, y in OPPOSITES.items()},
    ),
    Topic(
        ["What is a baby {x} called?", "What is a young {x} called?", "What do you call a baby {x}?"],
        "The user asks about a young {x}.",
        "A baby {x} is called a {y}.",
        YOUNG,
    ),
]
