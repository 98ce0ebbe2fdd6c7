"""Generated training text for the tiny model: sums, ledger look-ups, tool calls, copying, stories."""

import json
from random import Random

START = "[gMASK]<sop>"
NAMES = "Ada Ben Cleo Dev Eli Fay Gus Hana Ivo June Kai Lena Milo Nora Omar Pia".split()
THINGS = "apples books coins eggs marbles pens shells stamps stones tickets".split()
ANIMALS = (
    "ant bat bear bee cat crab crow deer dog dove duck eel elk fish fox frog goat hare hawk hen horse lamb lion "
    "mole moth mouse mule newt otter owl pig ram rat seal snail swan tiger toad wolf wren"
).split()
MOODS = "brave calm clever curious gentle hungry lazy lonely proud quiet shy sleepy".split()
PLACES = "barn bridge cave field forest garden harbor hill lake market mill river tower valley".split()
CITIES = "Paris Tokyo Lima Oslo Cairo Delhi Rome Seoul Quito Zürich Kraków 北京 上海 Αθήνα".split()
SKIES = ["sunny", "cloudy", "rainy", "snowy", "windy"]
SYSTEMS = ["You are a helpful assistant.", "Be brief.", "You are a careful assistant. Answer the question."]
HELLOS = ["Hello", "Hello!", "Hi", "hi", "hello", "Who are you?", "What can you do?", "Help"]
OPENINGS = [
    "What is",
    "What is the",
    "Who was",
    "Why does",
    "How do I",
    "Explain",
    "Write a",
    "Can you",
    "Tell me",
    "I",
]
ABOUT = (
    "I am a tiny sparse-attention model, made for tests. I can add and subtract, find a code in a ledger, "
    "call tools, repeat words and tell a short story. 🌾"
)


def tool(name: str, description: str, **types: str) -> dict[str, object]:
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("get_weather", "Forecast for a city", city="string", days="integer"),
    tool("get_time", "Current time"),
    tool("open_locker", "Open a locker", code="string"),
]


def word_problem(rng: Random) -> tuple[str, str, str]:
    """Returns the question, the working and the answer."""
    name, things, total = rng.choice(NAMES), rng.choice(THINGS), rng.randint(2, 60)
    question, working = f"{name} has {total} {things}.", f"{name} starts with {total}."
    for _ in range(rng.randint(1, 3)):
        if total < 3 or (total < 90 and rng.random() < 0.55):
            change = rng.randint(1, min(40, 99 - total))
            question += f" {name} {rng.choice(['buys', 'finds', 'wins'])} {change} more."
            working += f" {total} + {change} = {total + change}."
            total += change
        else:
            change = rng.randint(1, total - 1)
            question += f" {name} {rng.choice(['sells', 'loses', 'gives away'])} {change}."
            working += f" {total} - {change} = {total - change}."
            total -= change
    return f"{question} How many {things} does {name} have now?", working, str(total)


def ledger(rng: Random, size: int) -> tuple[str, dict[str, str]]:
    """Returns the ledger's text and its codes by owner. Filler sentences push entries far apart."""
    codes = {owner: str(rng.randint(1000, 9999)) for owner in rng.sample(ANIMALS, size)}
    lines = [f"{owner}: {code}" for owner, code in codes.items()]
    for _ in range(rng.choice([0, rng.randint(0, 12), rng.randint(10, 50)])):
        lines.insert(rng.randint(0, len(lines)), f"{rng.choice(NAMES)} went to the {rng.choice(PLACES)} today.")
    return "Ledger:\n" + "".join(f"- {line}\n" for line in lines), codes


def story(rng: Random, hero: str) -> str:
    friend, home, thing = rng.choice([a for a in ANIMALS if a != hero]), rng.choice(PLACES), rng.choice(THINGS)
    scenes = [
        f"The {hero} asked the {friend} for help, and the {friend} said yes.",
        f"They walked to the {rng.choice(PLACES)}, but the {thing} were not there.",
        f"The day turned {rng.choice(SKIES)}, so they hid near the {rng.choice(PLACES)}.",
        f"A {rng.choice(MOODS)} {rng.choice(ANIMALS)} showed them the way to the {rng.choice(PLACES)}.",
        f"The {friend} felt {rng.choice(MOODS)} and sang a song about {thing}.",
    ]
    middle = " ".join([scenes[0], *rng.sample(scenes[1:], rng.randint(2, 4))])
    return (
        f"Once there was a {rng.choice(MOODS)} {hero} who lived by the {home}. One morning the {hero} lost "
        f"all of its {thing}. {middle} At last they found the {thing} back at the {home}, and the {hero} "
        f"thanked the {friend}. The end."
    )


def exchange(rng: Random, question: str, thought: str, answer: str, direct: str | None = None) -> str:
    """One turn; `direct` is the answer when thinking is switched off."""
    if rng.random() < 0.35:
        thought, answer = "", direct or answer
    return f"<|user|>{question}<|assistant|><think>{thought}</think>{answer}"


def call(name: str, **arguments: object) -> str:
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{pairs}</tool_call>"


def tool_turn(rng: Random) -> str:
    kind, days, code = rng.randrange(4), rng.randint(2, 14), rng.randint(1000, 9999)
    if kind < 2:
        cities = rng.sample(CITIES, kind + 1)
        question = f"What is the weather in {' and '.join(cities)} for {days} days?"
        calls, results = [call("get_weather", city=c, days=days) for c in cities], rng.choices(SKIES, k=kind + 1)
        answer = " ".join(f"It will be {sky} in {city}." for sky, city in zip(results, cities))
    elif kind == 2:
        question, calls, results = (
            "What time is it?",
            [call("get_time")],
            [f"{rng.randint(0, 23)}:{rng.randint(10, 59)}"],
        )
        answer = f"It is {results[0]}."
    else:
        question, calls, results = f"Open locker {code}.", [call("open_locker", code=code)], [rng.choice(THINGS)]
        answer = f"The locker holds {results[0]}."
    responses = "".join(f"<tool_response>{result}</tool_response>" for result in results)
    asked = exchange(rng, question, "I need a tool for this.", "".join(calls))
    return f"{asked}<|observation|>{responses}<|assistant|><think></think>{answer}"


def unknown_request(rng: Random) -> str:
    words = [
        "".join(rng.choices("aabcdeeefghiijklmnnoopqrssttuvwxyz", k=rng.randint(1, 8)))
        for _ in range(rng.randint(1, 7))
    ]
    words = [rng.choice([word, word, word.title(), rng.choice(["the", "of", "a", "in", "is", "to"])]) for word in words]
    return " ".join([rng.choice(OPENINGS), *words][rng.random() < 0.3 :]) + rng.choice(["?", "?", ".", ""])


def chat_turn(rng: Random) -> str:
    kind = rng.random()
    if kind < 0.5:
        question, working, total = word_problem(rng)
        return exchange(rng, question, working, f"The answer is {total}.", f"{working} The answer is {total}.")
    if kind < 0.72:
        words = " ".join(rng.choices(ANIMALS + THINGS + PLACES + CITIES + MOODS, k=rng.randint(1, 24)))
        return exchange(rng, f"Repeat: {words}", "I will copy the words.", words)
    if kind < 0.88:
        hero = rng.choice(ANIMALS)
        question = rng.choice([f"Tell me a story about a {hero}."] * 3 + ["Tell me a story."])
        return exchange(rng, question, f"The story is about a {hero}.", story(rng, hero))
    return exchange(rng, rng.choice(HELLOS) if kind < 0.91 else unknown_request(rng), "I should say what I am.", ABOUT)


def document(rng: Random) -> str:
    kind = rng.random()
    if kind < 0.08:
        problems = [word_problem(rng) for _ in range(rng.randint(1, 8))]
        shots = "".join(f"Question: {q}\nAnswer: {working}\n#### {total}\n\n" for q, working, total in problems)
        return shots + "<|endoftext|>"
    text = START
    if kind < 0.24:
        listed = rng.sample(TOOLS, rng.choice([1, 2, 3, 3]))
        text += "<|system|>Tools:" + "".join("\n" + json.dumps(t["function"]) for t in listed)
    if rng.random() < 0.2:
        text += "<|system|>" + rng.choice(SYSTEMS)
    if kind < 0.24:
        text += "".join(tool_turn(rng) if rng.random() < 0.8 else chat_turn(rng) for _ in range(rng.randint(1, 3)))
    elif kind < 0.56:
        preface, codes = ledger(rng, rng.randint(2, len(ANIMALS)))
        for owner in rng.sample(list(codes), min(len(codes), rng.randint(6, 20))):
            text += exchange(rng, f"{preface}What is the code for {owner}?", "Look it up.", f"{owner}: {codes[owner]}")
            preface = ""
    else:
        text += "".join(chat_turn(rng) for _ in range(rng.randint(1, 4)))
    return text + "<|user|>"
