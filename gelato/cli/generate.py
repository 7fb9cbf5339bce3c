"""`gelato generate`."""

from functools import cache, partial
from pathlib import Path
from typing import Annotated

import typer
from tqdm.auto import tqdm
from typer import Argument, Option

import gelato
from gelato.cli.batching import LineErrorLog, read_tasks, run_with_fallback, split_batches
from gelato.cli.execution import DecodingOptions, run_batch
from gelato.cli.output import ResultPrinter
from gelato.cli.progress import configure_progress_bars
from gelato.cli.tasks import DEFAULT_CHAT_MODEL, DEFAULT_MODEL, ConstraintOptions
from gelato.errors import InvalidArgument
from gelato.inputs import KeywordSet, normalize_nfc
from pc_core.commands import Device, Dtype, Guide

_MAX_BATCH_SIZE = 16
_CONFLICTS = {
    "keywords": ["--input"],
    "--stream": ["--json", "--explain", "--suffix", "--particles", "--beams", "-n"],
    "--suffix": ["--explain", "--particles", "--chat"],
    "--particles": ["--explain", "--beams", "--weight", "--temperature", "--top-k", "--prompted"],
}


def generate(
    keywords: Annotated[
        list[str] | None, Argument(help="Words or quoted phrases that must all appear.")
    ] = None,
    ordered: Annotated[bool, Option("--ordered", help="Keep the keywords in order.")] = False,
    inflect: Annotated[
        bool, Option("--inflect", help="Let any inflection count, for bans too.")
    ] = False,
    any_of: Annotated[
        list[str] | None, Option("--any", metavar="A,B", help="One of these must appear.")
    ] = None,
    at: Annotated[
        list[str] | None, Option(metavar="N:WORD", help="WORD must be the N-th word.")
    ] = None,
    ban: Annotated[list[str] | None, Option(metavar="A,B", help="These must not appear.")] = None,
    ban_file: Annotated[Path | None, Option(help="A file of words that must not appear.")] = None,
    words: Annotated[str | None, Option(metavar="N|N-M", help="The number of words.")] = None,
    sentences: Annotated[
        str | None,
        Option(
            metavar="N|N-M|any",
            help="The number of sentences. By default 1, unless another option limits the text.",
        ),
    ] = None,
    ends_with: Annotated[str | None, Option(help="The text's last characters.")] = None,
    regex: Annotated[str | None, Option(help="A pattern that the whole text matches.")] = None,
    schema: Annotated[
        str | None, Option(metavar="FILE|JSON", help="A JSON schema that the text meets.")
    ] = None,
    template: Annotated[str | None, Option(help="A text with blanks, written as ___.")] = None,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    suffix: Annotated[str | None, Option(help="Fill the gap between the prompt and this.")] = None,
    chat: Annotated[bool, Option("--chat", help="Answer the prompt as a user's message.")] = False,
    system: Annotated[str | None, Option(help="A system message; implies --chat.")] = None,
    input_file: Annotated[
        Path | None, Option("--input", help="A file with one set of keywords per line.")
    ] = None,
    n: Annotated[int, Option("-n", help="The number of texts for each set of keywords.")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object per line.")] = False,
    stream: Annotated[
        bool, Option("--stream", help="Print one greedy or sampled text as it is written.")
    ] = False,
    explain: Annotated[
        bool, Option("--explain", help="Show how far the guide moved each token.")
    ] = False,
    max_new_tokens: Annotated[
        int | None, Option(help="By default 32, or more if the constraint needs them.")
    ] = None,
    sample: Annotated[bool, Option("--sample", help="Sample instead of searching.")] = False,
    beams: Annotated[
        int | None, Option(help="By default 16, or 1 for --schema; 1 is greedy.")
    ] = None,
    particles: Annotated[
        int | None, Option(help="Sample without bias, from this many particles.")
    ] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    temperature: Annotated[float, Option(help="For --sample.")] = 1.0,
    top_k: Annotated[int, Option(help="For --sample; 0 keeps every token.")] = 50,
    weight: Annotated[
        float | None, Option(help="Use the geometric mean, with this weight for the guide.")
    ] = None,
    prompted: Annotated[
        bool | None,
        Option(help="The prompt describes the format. By default for --schema, and chat regexes."),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            help="A hub id, a directory, commongen or commongen-supervised. By default commongen "
            f"for one sentence without a prompt, {DEFAULT_CHAT_MODEL} for --chat, and "
            f"otherwise {DEFAULT_MODEL}."
        ),
    ] = None,
    reranker: Annotated[
        str | None, Option(help="A second model, to choose among the beams' texts.")
    ] = None,
    guide: Guide = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Write text that has the given keywords, or the given form."""
    chat = chat or system is not None
    _check_conflicts(
        {
            "keywords": bool(keywords),
            "--input": input_file is not None,
            "--stream": stream,
            "--json": as_json,
            "--explain": explain,
            "--chat": chat,
            "--suffix": suffix is not None,
            "--particles": particles is not None,
            "--beams": beams not in (None, 1),
            "--weight": weight is not None,
            "--temperature": temperature != 1,
            "--top-k": top_k not in (0, 50),
            "--prompted": prompted is not None,
            "-n": n != 1,
        }
    )
    constraint_options = ConstraintOptions(
        ordered=ordered,
        inflect=inflect,
        any_of=any_of or [],
        at=at or [],
        ban=ban or [],
        ban_file=ban_file,
        words=words,
        sentences=sentences,
        ends_with=ends_with,
        regex=regex,
        schema=schema,
        template=template,
        prompt=prompt,
        is_infill=suffix is not None,
        is_chat=chat,
        is_posterior=particles is not None,
    )
    decoding_options = DecodingOptions(
        n=n,
        max_new_tokens=max_new_tokens,
        do_sample=sample,
        num_beams=beams,
        weight=weight,
        temperature=temperature,
        top_k=top_k,
        prompted=prompted,
        explain=explain,
        stream=stream,
        suffix=suffix,
        particles=particles,
        is_chat=chat,
        system_message=system,
    )
    # Other programs parse a formatted text, so it is printed alone and unchanged.
    has_format = constraint_options.has_format
    printer = ResultPrinter(
        as_json=as_json,
        keep_whitespace=has_format,
        include_prompt=not chat and (suffix is not None or not has_format),
        suffix=suffix or "",
    )
    log = LineErrorLog(input_file)
    if input_file is None:
        entry = KeywordSet(list(map(normalize_nfc, keywords or ())))
        tasks = [constraint_options.create_task(entry)]
    else:
        tasks = read_tasks(input_file, constraint_options, log)

    configure_progress_bars()
    load_model = cache(
        partial(gelato.load, guide=guide, reranker=reranker, device=device, dtype=dtype)
    )
    batch_size = _MAX_BATCH_SIZE if decoding_options.supports_batches else 1
    with tqdm(total=len(tasks), unit="set", disable=None if input_file else True) as progress_bar:
        for start_index, model_name, batch in split_batches(tasks, batch_size, model):
            run_tasks = partial(run_batch, load_model(model_name), decoding_options, printer)
            run_with_fallback(run_tasks, batch, None if seed is None else seed + start_index, log)
            progress_bar.update(len(batch))
    if log.error_count:
        raise typer.Exit(1)


def _check_conflicts(is_given: dict[str, bool]) -> None:
    for option, conflicting_options in _CONFLICTS.items():
        for conflicting_option in conflicting_options:
            if is_given[option] and is_given[conflicting_option]:
                raise InvalidArgument(f"give {option} or {conflicting_option}, not both")
