"""Keyword, ban and prompt files as editors, spreadsheets and pandas write them."""

import json

import pytest

from gelato import InvalidInputFile
from gelato.inputs import read_keyword_sets, read_prompts, read_words

KEYWORD_SETS = [["dog", "ice cream"], ["cat", "mat"]]
PROMPTS = ["The cat", 'A dog, "Rex"; a café']
QUOTED_PROMPT = '"A dog, ""Rex""; a café"'


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_text(content, encoding="utf-8")
        return path

    return write


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bans.txt", "- car\n* fire truck"),
        ("bans.txt", "•car\n  \u2013\tfire truck"),
        ("bans.txt", "1. car\n2) fire truck"),
        ("bans.md", "## Vehicles\n- [x] **car**\n---\n- [ ] `fire truck`"),
        ("bans.txt", "'car', 'fire truck',"),
        ("bans.txt", '\u2018car\u2019 "fire truck"'),
        ("bans.txt", "car|fire truck"),
        ("bans.txt", "car\uff0cfire truck"),
        ("bans.txt", "car  # vehicles, the \"big ones\nfire truck // don't"),
        ("bans.txt", "\u200ecar\u200e\n\u202afire truck\u202c\u200d"),
        ("bans.txt", "1\tcar\n2\tfire truck"),
        ("bans.json", '["\\u200ecar", "fire truck"]'),
        ("bans.csv", "word\ncar\nfire truck"),
        ("bans.csv", ",0\n0,car\n1,fire truck"),
        ("bans.csv", 'Banned words;Reason\ncar;"cheap; fast"\n"fire truck";red'),
    ],
)
def test_ban_files_give_the_same_words(write_file, name, content):
    assert read_words(write_file(name, content)) == ["car", "fire truck"]


@pytest.mark.parametrize("delimiter", ["\n", ", ", " ", "\t"])
def test_punctuation_in_keywords_is_kept(write_file, delimiter):
    keywords = ["#hashtag", "C++", "C#", "don't", "3.5", "x-ray", "-ish", "'tis", "A*", "f**k"]
    keywords += ["and/or", "U.S.", "-5", "1.", "||", "https://a.example/#b", "a\u200cb", "word"]
    path = write_file("words.txt", delimiter.join(keywords))
    assert [word for _, entry in read_keyword_sets(path) for word in entry.keywords] == keywords
    assert delimiter == " " or read_words(path) == keywords


def test_quotes_protect_a_keyword(write_file):
    keywords = ["word", "1. FC Köln", "a|b", "car*", "a # b", "'n'", "Mission: Impossible"]
    path = write_file("bans.txt", "\n".join(map('"{}"'.format, keywords)) + "\nrock 'n' roll, jazz")
    assert read_words(path) == [*keywords, "rock 'n' roll", "jazz"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bans.txt", "bus\ncar #vehicles", "line 2: '#' may start a comment"),
        ("bans.txt", "bus\ncar*", "line 2: wildcards"),
        ("bans.txt", "bus\n\\bcar\\b", "line 2: wildcards"),
        ("bans.txt", "bus\ncar|truck, van", "line 2: both commas and vertical bars"),
        ("bans.txt", "vehicles: car, truck", "line 1: 'vehicles:' may be a label"),
        ("bans.txt", 'bus\nvan\n["car", "truck"]', "line 3: JSON"),
        ("bans.txt", "word\ncar", "line 1: 'word' may be a header"),
        ("bans.csv", "word,size\ncar,small", "line 1: 'word,size' may be a header"),
        ("bans.csv", "car\nword 1,word 2\nbus,van", "line 1: text above the header in line 2"),
        ("bans.csv", "word,notes\ncar,small,red", "line 2: 3 cells for 2 columns"),
        ("bans.csv", "word 1,word 2\ncar,NA", "line 2: NA may be a missing value"),
    ],
)
def test_an_ambiguous_ban_file_names_the_line(write_file, name, content, message):
    with pytest.raises(InvalidInputFile, match=message):
        read_words(write_file(name, content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("sets.csv", "Keyword 1,Keyword 2\ndog,ice cream\ncat,mat"),
        ("sets.txt", "concept_1\tconcept_2\ndog\tice cream\ncat\tmat"),
        ("sets.csv", "Keyword 2,Keyword 1\nice cream,dog\nmat,cat"),
        ("sets.csv", "dog,ice\tcream\ncat,mat"),
        ("sets.csv", ",0,1\n0,dog,ice cream\n1,cat,mat"),
        ("sets.csv", ",first,second\n7,dog,ice cream\n3,cat,mat"),
        ("sets.csv", "0,1\ndog,ice cream\ncat,mat"),
        ("sets.csv", "0,dog,ice cream\n1,cat,mat"),
        ("sets.csv", '"","V1","V2"\n"1","dog","ice cream"\n"2","cat","mat"'),
        ("sets.csv", 'id,keywords,notes\na7,"dog, ice cream",x\nb3,cat mat,y'),
        ("sets.csv", ",concepts\n0,\"['dog', 'ice cream']\"\n1,['cat' 'mat']"),
        ("sets.csv", "keywords\ndog,ice cream\ncat mat"),
        ("sets.csv", "kw1;kw2\ndog;ice cream\n;\nkw1;kw2\ncat;mat"),
        ("sets.md", "| One | Two |\n|---|---|\n| dog | ice cream |\n| cat | mat |"),
        ("sets.txt", "1. dog 'ice cream'  # summer\n2. cat mat"),
    ],
)
def test_keyword_tables_give_the_same_sets(write_file, name, content):
    entries = read_keyword_sets(write_file(name, content))
    assert [entry.keywords for _, entry in entries] == KEYWORD_SETS


def test_a_table_has_line_numbers_and_prompts(write_file):
    path = write_file("sets.csv", f"Prompt,Keyword\n\n{QUOTED_PROMPT},ice cream\n,cat")
    assert read_keyword_sets(path) == [(3, (["ice cream"], PROMPTS[1])), (4, (["cat"], None))]


@pytest.mark.parametrize(
    "sets",
    [
        [["1984", "book"], ["7", "word", "id"], ["B1", "B2"], ["school", "term 1"]],
        [["word1", "word2"], ["word3", "word4"]],
    ],
)
def test_a_csv_file_without_a_header_keeps_all_cells(write_file, sets):
    path = write_file("sets.csv", "\n".join(map(",".join, sets)))
    assert [entry.keywords for _, entry in read_keyword_sets(path)] == sets


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("prompts.txt", "\n".join(PROMPTS)),
        ("prompts.json", json.dumps(PROMPTS, indent=2)),
        ("prompts.json", json.dumps([{"id": 1, "Prompt": prompt} for prompt in PROMPTS])),
        ("prompts.json", json.dumps({"prompts": PROMPTS})),
        ("prompts.json", "\n".join(map(json.dumps, PROMPTS))),
        ("prompts.NDJSON", "\n".join(json.dumps({"prompt": prompt}) for prompt in PROMPTS)),
        ("prompts.csv", f"The cat\n{QUOTED_PROMPT}"),
        ("prompts.csv", f"prompt\nThe cat\n{QUOTED_PROMPT}"),
        ("prompts.csv", f",0\n0,The cat\n1,{QUOTED_PROMPT}"),
        (
            "prompts.csv",
            f'sep=;\nExport\nid;Prompt;notes\n1;The cat;"a\nb"\n;;\n2;{QUOTED_PROMPT};',
        ),
        ("prompts.tsv", f"text\tlabel\nThe cat\t1\n{PROMPTS[1]}\t0"),
    ],
)
def test_prompt_files_give_the_same_prompts(write_file, name, content):
    assert read_prompts(write_file(name, content)) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("prompts.csv", "a,b\n1,The cat", "line 1: expected 1 column.* 'prompt'"),
        ("prompts.csv", "id\n1\n2", "line 1: the header has no column named 'prompt'"),
        ("prompts.csv", "a;b\n1;The cat", "line 1: expected 1 column"),
        ("prompts.csv", 'id,prompt\n1,"a\nb"\n2,A dog, Rex', "line 4: expected 2 column"),
        ("prompts.csv", 'prompt\n"The cat\nA dog', "line 2: not valid CSV"),
        ("prompts.json", '[\n"a"\n"b"]', "line 3: not valid JSON"),
        ("prompts.json", '["a", {"messages": []}]', "array item 2: expected a string"),
        ("prompts.ndjson", '"a"\n\n3', "line 3: expected a string"),
        ("prompts.ndjson", '{"prompt": "a"\n"b"', "line 1: not one whole JSON value"),
        ("prompts.txt", '{"prompt": "a"}\n{"prompt": "b"}', "line 1: the file contains JSON"),
        ("prompts.yaml", "- The cat", "not supported"),
    ],
)
def test_a_malformed_prompt_file_names_the_line(write_file, name, content, message):
    with pytest.raises(InvalidInputFile, match=message):
        read_prompts(write_file(name, content))
