"""The prompts for distilling a chat model, if the user gives none."""

from itertools import product

_TEMPLATES = (
    "Write one sentence about {}.",
    "Write two sentences about {}.",
    "Write a short story that involves {}.",
    "Tell me about something that happened to you and {}.",
    "Describe a scene with {} in simple words.",
    "Write a short poem about {}.",
    "Write a brief email to a friend about {}.",
    "Write a news item about {}, with a date and a place.",
    "Write a short review of {}.",
    "Explain {} to a child.",
    "What should I know about {}?",
    "List five things to do with {}.",
    "Give some numbers, dates and prices to do with {}.",
    "Ask a question about {}, then answer it briefly.",
    "Suggest a name and a slogan for {}.",
    "Write a Python function to do with {}.",
    "Describe {} as a JSON object. Reply with JSON only.",
    "Make up a JSON record for {}.",
    "Give a JSON array of examples to do with {}.",
    "Return one line of JSON with an id, a name, a date and other details of {}.",
    "Write the JSON that an API returns for {}.",
    "Answer in JSON, with a short description and a list of tags: {}.",
)
_TOPICS = """
a dog, a cat, a horse, a bird, a fish, a lion, a bee, a tree, a flower, a garden, a farm, a forest,
a river, a mountain, a beach, an island, a desert, a storm, the snow, the sun, the moon, a planet,
a city, a village, a country, a street, a bridge, a castle, a house, a kitchen, a school, a library,
a museum, a hospital, a hotel, a restaurant, a shop, a market, a bank, a factory, an office, a park,
a child, a family, a friend, a teacher, a doctor, a farmer, a soldier, a king, an artist, a student,
a customer, an employee, a user, a scientist, a team, a company, a government, an election, a law,
a war, a car, a train, a bicycle, a boat, a flight, a journey, a holiday, a wedding, a party,
a meeting, a concert, a football match, a race, a game, a toy, a ball, a book, a film, a song,
a painting, a photograph, a letter, a newspaper, a meal, a cake, a recipe, a cup of coffee, fruit,
a dress, a pair of shoes, a chair, a window, a clock, a knife, a fire, a phone, a computer, a robot,
a website, a database, a file, an error, a password, a payment, an order, a product, a job, a task,
an exam, a language, an illness, a medicine, exercise, sleep, a dream, love, money, history,
mathematics, electricity, the climate, an experiment, an accident, a crime, a gift, a problem
"""

DEFAULT_CHAT_PROMPTS = [
    template.format(" ".join(topic.split()))
    for template, topic in product(_TEMPLATES, _TOPICS.split(","))
]
