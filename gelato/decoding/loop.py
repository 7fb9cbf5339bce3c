"""The decoding loop: one model call for each token, shared by a batch of jobs."""

import codecs
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from transformers import PreTrainedModel

from gelato.config.generation import DecodingConfig
from gelato.decoding.beam_search import BeamSearch
from gelato.decoding.decoder import Decoder, Job
from gelato.decoding.hypotheses import SearchDecoder
from gelato.decoding.requests import Request
from gelato.decoding.sampling import SamplingDecoder
from gelato.integrations.transformers.session import ModelSession
from gelato.results import Result
from pc_core import HMM

# The size of one batch on a CPU. An accelerator takes _ACCELERATOR_SCALE times as much.
_MAX_BATCH_ROWS = 128
_MAX_CACHED_TOKENS = 8192
_MAX_BATCH_TABLE_BYTES = 256 * 2**20
_ACCELERATOR_SCALE = 8


def decode_requests(
    model: PreTrainedModel, guide: HMM, requests: Sequence[Request], generator: torch.Generator
) -> list[list[Result]]:
    """Return every text that each request's search finished, best first."""
    scale = 1 if guide.device.type == "cpu" else _ACCELERATOR_SCALE
    groups: dict[DecodingConfig, list[tuple[int, Job]]] = defaultdict(list)
    for index, request in enumerate(requests):
        groups[request.config.decoding] += [
            (index, job) for job in _split_into_jobs(request, scale)
        ]
    results: list[list[Result]] = [[] for _ in requests]
    for config, group in groups.items():
        owners = iter([index for index, _ in group])
        for jobs in _split_into_batches((job for _, job in group), scale):
            decoder: Decoder
            if config.beam_count > 1:
                decoder = SearchDecoder(BeamSearch, jobs, guide, generator)
            else:
                decoder = SamplingDecoder(jobs, guide, generator)
            for job_results in run_decoder(model, decoder):
                results[next(owners)] += job_results
            del decoder  # frees its tables before the next batch allocates its own
    return results


def run_decoder(model: PreTrainedModel, decoder: Decoder) -> list[list[Result]]:
    """Decode to the end, and return the results of each job."""
    for _ in _iterate_steps(model, decoder):
        pass
    return decoder.get_results()


def stream_text(model: PreTrainedModel, decoder: SamplingDecoder) -> Iterator[str]:
    """Yield the text of the first row as it grows, in whole characters."""
    utf8 = codecs.getincrementaldecoder("utf-8")()
    written = 0
    for _ in _iterate_steps(model, decoder):
        tokens, is_open = decoder.get_first_tokens()
        if text := utf8.decode(decoder.vocabulary.join_bytes(tokens[written:])):
            yield text
        if not is_open:
            return
        written = len(tokens)


@torch.inference_mode()
def _iterate_steps(model: PreTrainedModel, decoder: Decoder) -> Iterator[None]:
    """Yield each time that the decoder has taken a step."""
    requests = [job.request for job in decoder.jobs]
    budget = max(request.config.budget for request in requests)
    session = ModelSession(model, [request.tokens for request in requests], budget)
    guide = decoder.guide
    while True:
        log_probs = session.compute_log_probs(guide.vocab_size, guide.dtype)
        selection = decoder.step(log_probs)
        yield
        if selection is None:
            return
        session.advance(*selection)


def _get_max_rows(requests: Iterable[Request], scale: int) -> int:
    """Return how many rows to run together; long ones have large attention caches."""
    length = max(len(request.tokens) + request.config.budget for request in requests)
    return max(1, min(scale * _MAX_BATCH_ROWS, scale * _MAX_CACHED_TOKENS // length))


def _split_into_jobs(request: Request, scale: int) -> list[Job]:
    config = request.config.decoding
    if config.beam_count > 1:
        return [Job(request, config.beam_count)] * (config.n if config.do_sample else 1)
    size = _get_max_rows([request], scale)
    return [Job(request, min(size, config.n - start)) for start in range(0, config.n, size)]


def _split_into_batches(jobs: Iterable[Job], scale: int) -> Iterator[list[Job]]:
    """Gather consecutive jobs that can run together."""
    batch: list[Job] = []
    for job in jobs:
        if batch and not _can_run_together([*batch, job], scale):
            yield batch
            batch = []
        batch.append(job)
    yield batch


def _can_run_together(jobs: list[Job], scale: int) -> bool:
    requests = [job.request for job in jobs]
    table_bytes = {(each.row.automaton, each.row.budget): each.table_bytes for each in requests}
    return (
        sum(job.width for job in jobs) <= _get_max_rows(requests, scale)
        and (len(table_bytes) == 1 or sum(table_bytes.values()) <= scale * _MAX_BATCH_TABLE_BYTES)
        # Prompts are padded to the longest, and the largest budget must fit after that.
        and max(each.config.budget for each in requests)
        <= min(each.max_budget for each in requests)
    )
