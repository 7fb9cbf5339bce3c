import json
import re
import sys

import pytest

import gelato
from gelato import cli
from gelato.inputs import read_keyword_sets, read_words
from tests.gelato import oracle


@pytest.fixture
def run_cli(monkeypatch, capsys):
    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["gelato", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return run_main


@pytest.fixture
def run_generate(run_cli, toy_directory):
    return lambda *arguments: run_cli(
        "generate", "--model", toy_directory, "--guide", "none", *arguments
    )


def test_the_readme_command(run_cli):
    exit_code, stdout, _ = run_cli("generate", "frisbee", "caught", "dog", "--ordered")
    assert not exit_code
    expected = oracle.both(oracle.in_order("frisbee", "caught", "dog"), oracle.sentences(1, 1))
    assert expected.check(stdout)


def test_the_default_model_is_selected_per_line(run_cli, monkeypatch, toy, tmp_path):
    loaded_models = []
    monkeypatch.setattr("gelato.load", lambda name, **_: loaded_models.append(name) or toy)
    path = tmp_path / "sets.jsonl"
    path.write_text('["cat"]\n{"keywords": ["dog"], "prompt": "A"}\n["mat"]\n')
    _, stdout, _ = run_cli("generate", "--input", path, "--json")
    assert [json.loads(line)["line"] for line in stdout.splitlines()] == [1, 2, 3]
    run_cli("generate", "cat", "--sentences", "2")
    assert loaded_models == ["commongen", "openai-community/gpt2", "openai-community/gpt2"]


def test_every_option_reaches_the_constraint(run_generate):
    options = "--any mat,saw --at 1:the --ban a,on --words 5-7 --ends-with ! -n 3 --sample --json"
    exit_code, stdout, _ = run_generate(
        "cat", "dog", "--ordered", "--prompt", "A", *options.split()
    )
    texts = [json.loads(line)["text"] for line in stdout.splitlines()]
    assert (exit_code, len(texts)) == (None, 3)
    cases = [
        oracle.in_order("cat", "dog"),
        oracle.contains("mat", "saw"),
        oracle.contains("the", at_word=1),
        oracle.negation(oracle.contains("a", "on")),
        oracle.words(5, 7),
        oracle.ends_with("!"),
    ]
    assert all(case.check(text, "A") for case in cases for text in texts)


def test_an_invalid_line_does_not_affect_other_lines(run_generate, tmp_path):
    path = tmp_path / "sets.txt"
    path.write_text(
        '["cat", "dog"]\n{"keywords": 3}\n\n["mat"]\n{"concepts": ["saw"], "prompt": "A"}\n'
    )
    exit_code, stdout, stderr = run_generate("--input", path, "--ban", "mat", "--json")
    records = [json.loads(line) for line in stdout.splitlines()]
    assert [(r["line"], r["keywords"], r["prompt"]) for r in records] == [
        (1, ["cat", "dog"], ""),
        (5, ["saw"], "A"),
    ]
    assert exit_code == 1
    assert "line 2: expected a list" in stderr
    assert "line 4: Contains('mat') contradicts" in stderr


@pytest.mark.parametrize(
    "content",
    [
        "café, ice cream, dog\n",
        "\ufeffcafé,ice cream,dog,,\r\n\r\n",
        "sep=;\n# exported\ncafe\u0301;ice cream;dog\r",
        "café\tice\u00a0cream\tdog",
        '  café  "ice cream" dog ',
        "café “ice cream” dog",
        '"café", "ice cream", "dog"',
        '["caf\\u00e9", "ice cream", "dog"]',
        '{"Keywords ": ["café", "ice cream", "dog"]}',
        "café,\tice cream,\tdog",
        "\n\ufeffcafé\u200b, ice cream, dog",
    ],
)
def test_keyword_file_variants_give_the_same_keywords(tmp_path, content):
    (tmp_path / "sets").write_bytes(content.encode())
    ((_, entry),) = read_keyword_sets(tmp_path / "sets")
    assert entry.keywords == ["café", "ice cream", "dog"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"caf\xe9\ndog\nmat", "save the file as UTF-8"),
        (b"a, b; c\ndog\nmat", "commas and semicolons"),
        (b"\x1b[32mcat\ndog\nmat", "control character"),
        (b'keywords\n["dog"]\n["mat"]', "JSON"),
        (b"[" * 10**5 + b'\n["dog"]\n["mat"]', "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_first_line_does_not_affect_other_lines(tmp_path, content, message):
    (tmp_path / "sets").write_bytes(content)
    (line_number, error), *others = read_keyword_sets(tmp_path / "sets")
    assert (line_number, message in str(error)) == (1, True)
    assert [(n, entry.keywords) for n, entry in others] == [(2, ["dog"]), (3, ["mat"])]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf_16_is_rejected(tmp_path, encoding):
    (tmp_path / "sets").write_bytes("café\n".encode(encoding))
    with pytest.raises(gelato.InvalidInputFile, match="save the file as UTF-8"):
        read_keyword_sets(tmp_path / "sets")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no constraint"),
        ([""], "empty"),
        (["cat", "--ban", "cat"], "contradicts"),
        (["cat", "dog", "--max-new-tokens", "2"], "at least 3 tokens"),
        (["cat", "--words", "few"], "--words takes"),
        (["cat", "--at", "dog"], "--at takes"),
        (["cat", "-n", "x"], "Invalid value"),
        (["cat", "--device", "nowhere"], "not available"),
        (["cat", "--model", "/no/such/model"], "cannot load"),
        (["cat", "--guide", "/no/such/guide"], "neither a folder"),
        (["--input", "/no/such/file"], "No such file"),
        (["cat", "--prompt", "\udcff"], "check the text's encoding"),
        (["cat", "--dtype", "int8"], "dtype must be"),
        (["cat", "--prompt", "a " * 200], "context of 128"),
    ],
)
def test_a_user_error_is_printed_in_one_line(run_generate, arguments, message):
    exit_code, stdout, _ = run_generate(*arguments)
    assert message in exit_code
    assert "\n" not in exit_code
    assert not stdout


def test_distill(run_cli, toy_directory, tmp_path):
    options = "--tokens 2000 --length 8 --batch-size 64 --states 4 --epochs 1"
    exit_code, stdout, stderr = run_cli("distill", toy_directory, "-o", tmp_path, *options.split())
    assert not exit_code
    assert "held-out log-likelihood" in stdout
    assert "sampling" in stderr
    assert options in json.loads((tmp_path / "config.json").read_text())["metadata"]["command"]


def test_formatted_text_is_printed_unchanged(run_generate, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text('{"type": "array", "items": {"const": "é  x"}, "minItems": 1}', "utf-8-sig")
    exit_code, stdout, _ = run_generate("--schema", path, "--prompt", "A", "--max-new-tokens", 20)
    assert (exit_code, set(json.loads(stdout))) == (None, {"é  x"})
    assert run_generate("--regex", "a  b\nc", "--stream")[1] == "a  b\nc\n"
    assert re.fullmatch(
        r"(?=.*cat)The .+ .+\.\n", run_generate("cat", "--template", "The ___ ___.")[1], re.I
    )


def test_a_gap_is_printed_between_its_prompt_and_suffix(run_generate):
    _, stdout, _ = run_generate(
        "dog", "--prompt", "A ", "--suffix", "sat down.", "--max-new-tokens", 5
    )
    assert re.fullmatch(r"A .*dog.* sat down\.\n", stdout)


def test_a_ban_file_has_one_word_or_phrase_per_line(tmp_path):
    path = tmp_path / "bans.txt"
    path.write_text('# mine\r\ncat\r\n\r\nice cream, "a, b"\r\nNew York\r\n', "utf-8-sig")
    assert read_words(path) == ["cat", "ice cream", "a, b", "New York"]


def test_particles_report_the_evidence_and_explain_lists_each_token(run_generate):
    _, stdout, stderr = run_generate(
        "cat", "--particles", 8, "-n", 2, "--json", "--max-new-tokens", 5
    )
    assert [json.loads(line)["log_evidence"] < 0 for line in stdout.splitlines()] == [True, True]
    assert "p(constraint)" in stderr
    _, stdout, _ = run_generate("--regex", " cat", "--explain")
    assert [line.split()[-1] for line in stdout.splitlines()[:2]] == ["cat", "success"]
    assert stdout.splitlines()[-1].split()[::3] == ["(end)", "1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cat --stream --json", "not both"),
        ("cat --chat", "--prompt"),
        ("cat --chat --prompt Hi", "no chat template"),
        ("--schema missing.json", "missing.json"),
        ("--template none", "blank"),
        ("--regex (", "not a valid"),
    ],
)
def test_format_and_mode_errors_are_printed_in_one_line(run_generate, arguments, message):
    exit_code, stdout, _ = run_generate(*arguments.split())
    assert (message in exit_code, "\n" in exit_code, stdout) == (True, False, "")


def test_an_indented_json_array_is_not_read_as_words(tmp_path):
    (path := tmp_path / "sets.json").write_text(json.dumps([{"keywords": ["dog"]}], indent=2))
    with pytest.raises(gelato.InvalidInputFile, match="line 1: JSON over several lines"):
        read_keyword_sets(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--states 0", "states must be"),
        ("--length 500", "context of 128"),
        ("--chat", "no chat template"),
        ("--tokens 1 --length 2 --batch-size 2 --states 50", "too few for 50 states"),
    ],
)
def test_a_distill_error_is_printed_in_one_line(run_cli, toy_directory, tmp_path, options, message):
    exit_code, _, stderr = run_cli("distill", toy_directory, "-o", tmp_path, *options.split())
    assert re.fullmatch(f"error: .*{message}.*", exit_code)
    assert "Traceback" not in stderr


@pytest.mark.parametrize("target", ["SteeredModel.generate", "cli.tasks.Contains"])
@pytest.mark.parametrize("error_type", [ValueError, KeyError])
def test_a_bug_gets_a_traceback_and_no_line_is_blamed(
    run_generate, monkeypatch, tmp_path, target, error_type
):
    def raise_error(*args, **_):
        if args == ("word",):  # the check of the options, before any line is read
            return gelato.Contains("word")
        raise error_type("injected")

    monkeypatch.setattr(f"gelato.{target}", raise_error)
    path = tmp_path / "sets.txt"
    path.write_text("cat\ndog\n")
    exit_code, stdout, stderr = run_generate("--input", path)
    assert exit_code.startswith("internal error: this is a bug in gelato")
    assert stderr.count("Traceback") == 1
    assert f"{error_type.__name__}: " in stderr
    assert (stdout, "sets.txt, line" in stderr) == ("", False)


def test_an_oversized_json_integer_is_an_error_of_its_line(tmp_path):
    path = tmp_path / "sets.jsonl"
    path.write_text(f'[{"1" * 5000}]\n["dog"]')
    (_, error), (_, entry) = read_keyword_sets(path)
    assert isinstance(error, gelato.InvalidInputFile)
    assert entry.keywords == ["dog"]
