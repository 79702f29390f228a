"""Has a model write varied prompts, by continuing the first words of a user's turn or of a document."""

import random
from collections.abc import Callable

# Continues each text by at most so many tokens. With the flag, the text begins a user's turn, else a document.
Writer = Callable[[list[str], int, bool], list[str]]


def choices(text: str) -> list[str]:
    return [choice.strip(" \n") for choice in text.split("|")]


SUBJECTS = choices("""
    football|tennis|basketball|the Olympics|cricket|an election|parliament|a court case|the police|a hospital|a school|
    a storm|an earthquake|a fire|airlines|railways|cars|shipping|banks|taxes|the stock market|a start-up|advertising|
    farming|cooking|wine|travel|hotels|fashion|a film|a television series|a novel|poetry|pop music|opera|painting|
    architecture|video games|chess|ancient Rome|ancient Egypt|the Middle Ages|a war|a revolution|a royal family|India|
    China|Japan|Africa|Brazil|Canada|Australia|Russia|France|Germany|Britain|the United States|the Middle East|rivers|
    mountains|oceans|birds|dogs|insects|forests|the climate|energy|planets|space flight|physics|chemistry|genetics|
    the brain|the heart|vaccines|diet|exercise|sleep|psychology|philosophy|religion|languages|law|human rights|
    marriage|children|friendship|careers|housing|charity|computers|phones|the internet|robots|privacy|statistics""")
NAMES = choices("""
    Ada|Ben|Carlos|Dana|Emeka|Fiona|Grace|Hiro|Ivan|Jill|Kofi|Lena|Mike|Nadia|Oscar|Priya|Rosa|Sam|Tom|Wei|Yusuf""")
LANGUAGES = {
    "French": choices("Le gouvernement|Nous avons|Il y a|Dans la ville|Les enfants|Selon le"),
    "German": choices("Die Stadt|Wir haben|Es gibt|Am Montag|Der neue|Nach dem"),
    "Spanish": choices("El gobierno|Los niños|En la ciudad|Hay muchas|La empresa|Durante el"),
    "Italian": choices("Il governo|La città|Ci sono|Nel corso"),
}
QUESTIONS = choices("""
    Who|Who was the|Who wrote|Who won|When did|When was the|Where is|Where did|What is the|What was the|What are|
    What does|Which|Why do|Why did|How many|How does|How long|Is it true that|In what year""")
REQUESTS = choices("""
    |I|I'm|I need|My|Can you|Could you|How can I|Please|Explain|Describe|Compare|List|Suggest|Give me|Imagine|Suppose|
    You are a|Act as|Write a|Write an email|Write a story|Write a poem|Create a|Draft a|Design|Analyze|If|Given""")
TOPICAL = choices("""
    I have a question about {}. What|I have a question about {}. How|On the subject of {}: why|
    Write a short essay on {} that|Write a story about {} in which|Write a blog post about {} and|
    You are an expert on {}. Explain|Tell me about {} and|Make a plan for a project on {} that""")
CODE = choices("""
    Write a Python function that|Write a Python program to|Implement a|Write a JavaScript function to|In C++, how do I|
    Write an SQL query that|Write a shell script that|Write a Java class that|How do I write an HTML page that""")
MATHS = choices("""
    {name} has {n}|{name} buys {n}|{name} earns ${n}|{name} is {n} years|{name} spends {n}|{name} and {other} share|
    A shop sells {n}|A train travels {n}|A class has {n}|There are {n}|A farmer has {n}|Every day, {name}|
    Solve for x: {n}|What is {n}|A rectangle has|Find the probability that|Let f(x) =""")
DOCUMENTS = choices("""
    News about {subject}\n\nOn Tuesday,|Report on {subject}\n\nOfficials said|A story from the papers on {subject}: "|
    Latest on {subject}\n\n{name}|An interview about {subject}\n\n{name}, {n}, said|The history of {subject}\n\nIn 19|
    Encyclopedia: {subject}\n\nThe|Notable people: {subject}\n\n{name}|Facts and figures on {subject}\n\nIn 20|
    A review, on {subject}\n\nI|A study of {subject} found|Last week, a dispute over {subject}|{name} (born""")
PASSAGE_TASKS = choices("""
    Summarize this text.\n\n{}|{}\n\nWrite a short summary of the above.|Give a summary of the article: {}|
    What are the main points here?\n\n{}|{}\n\nSum this up in three sentences.|Shorten the following: {}|
    Rewrite this more formally:\n{}|{}\n\nExplain this in simple words.|Correct any mistakes:\n\n{}|
    List the names, dates and numbers in this text as JSON.\n\n{}|{}\n\nIs the tone positive or negative, and why?""")
PASSAGE_QUESTIONS = choices("""
    {0}\n\n{1}|{0}\n{1}|Context: {0}\n\nQuestion: {1}|Answer from the text below. {1}\n\n{0}""")
TRANSLATIONS = choices("Translate into {1}: {0}|{0}\n\nWhat is this in {1}?|Put this {2} text into {1}.\n{0}")


def fill(template: str, rng: random.Random) -> str:
    name, other = rng.sample(NAMES, 2)
    return template.format(name=name, other=other, n=rng.randint(2, 90), subject=rng.choice(SUBJECTS))


def whole_sentences(text: str) -> str:
    """Drops the unfinished sentence that a limit on tokens leaves."""
    end = max(map(text.rfind, ".?!"))
    return text[: end + 1] if end > 0 else text


def first_question(text: str) -> str:
    return text[: text.find("?") + 1] or whole_sentences(text)


def short_prompts(write: Writer, count: int, rng: random.Random) -> list[str]:
    def draw(templates: list[str], share: float) -> list[str]:
        return rng.choices(templates, k=round(share * count))

    questions = [first_question(text) for text in write(draw(QUESTIONS, 0.2), 20, True)]
    questions = [rng.choice([text, text, text.lower()]) for text in questions]
    problems = [first_question(text) for text in write([fill(text, rng) for text in draw(MATHS, 0.2)], 72, True)]
    topical = [text.format(rng.choice(SUBJECTS)) for text in draw(TOPICAL, 0.2)]
    requests = write(draw(REQUESTS, 0.24) + topical + draw(CODE, 0.08), 40, True)
    languages = draw(list(LANGUAGES), 0.08)
    foreign = write([rng.choice(LANGUAGES[language]) for language in languages], 40, False)
    translations = [
        rng.choice(TRANSLATIONS).format(whole_sentences(text), "English", language)
        for text, language in zip(foreign, languages, strict=True)
    ]
    return questions + problems + [whole_sentences(text) for text in requests] + translations


def passage_prompts(write: Writer, count: int, rng: random.Random) -> list[str]:
    openings = [fill(text, rng) for text in rng.choices(DOCUMENTS, k=count)]
    passages = [whole_sentences(text).split("\n\n", 1)[-1] for text in write(openings, 200, False)]
    asked = passages[: count * 2 // 5]
    # A question is written from the passage's beginning alone, which spares most of its prefill.
    stems = [f"{whole_sentences(text[:300])}\n\n" for text in asked]
    written = write([stem + rng.choice(QUESTIONS) for stem in stems], 20, True)
    questions = [first_question(text[len(stem) :]) for stem, text in zip(stems, written, strict=True)]

    def among_others(passage: str) -> str:
        parts = [passage, *rng.choices(passages, k=rng.choice([0, 0, 0, 1, 1, 3]))]
        return "\n".join(rng.sample(parts, len(parts)))

    pairs = zip(asked, questions, strict=True)
    prompts = [rng.choice(PASSAGE_QUESTIONS).format(among_others(text), question) for text, question in pairs]
    return prompts + [rng.choice(PASSAGE_TASKS).format(among_others(text)) for text in passages[len(asked) :]]


def write_prompts(write: Writer, count: int, rng: random.Random) -> list[str]:
    """Returns about `count` prompts. Those with a passage teach the head to copy from far back."""
    with_passage = count * 3 // 10
    return short_prompts(write, count - with_passage, rng) + passage_prompts(write, with_passage, rng)
