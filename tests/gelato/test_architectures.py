"""Results on unusual architectures and wrappers, against each model's own forward pass."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import gelato
from gelato import Contains
from gelato.integrations.transformers.language_model import LanguageModel
from gelato.integrations.transformers.session import ModelSession
from tests.gelato.toys import make_letter_tokenizer, make_tiny_model
from tests.hmms import random_hmm

TOKENIZER = make_letter_tokenizer("abcdefgh ")
PROMPTS = ["a", "bad egg ", "fed"]
POSITION_COUNT = 24
LONG_ROPE = {
    "original_max_position_embeddings": 6,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [8.0] * 4,
    },
}
ARCHITECTURES = {
    "phi3": LONG_ROPE,
    "rwkv": {},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 2, "init_std": 0.3},
    "minimax": {"num_local_experts": 2, "head_dim": 8},
    "rembert": {"is_decoder": True, "input_embedding_size": 8, "output_embedding_size": 8},
    "bert": {"is_decoder": False},  # later tokens change the logits of earlier positions
    "roberta": {"is_decoder": True, "pad_token_id": 9},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 16},
    "mamba": {},
}


def create_model(model_type, **options):
    end_token = TOKENIZER.eos_token_id
    defaults = {
        "vocab_size": len(TOKENIZER),
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": POSITION_COUNT,
        "initializer_range": 0.3,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], end_token),
    }
    options = {name: value for name, value in (defaults | options).items() if value is not None}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **options)).eval()


def create_peft_model(method):
    peft = pytest.importorskip("peft")
    config_class, options = {
        "prefix": (peft.PrefixTuningConfig, {"num_virtual_tokens": 3}),
        "prompt": (peft.PromptTuningConfig, {"num_virtual_tokens": 3}),
        "lora": (peft.LoraConfig, {"init_lora_weights": False}),
        "alora": (peft.LoraConfig, {"init_lora_weights": False, "alora_invocation_tokens": [4, 3]}),
    }[method]
    config = config_class(task_type="CAUSAL_LM", **options)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return peft.get_peft_model(create_model("llama"), config).eval()


def steer_model(model):
    return gelato.SteeredModel(model, TOKENIZER, random_hmm(0, 2, len(TOKENIZER)))


@torch.no_grad()
def compute_log_probs(model, tokens):
    inputs = torch.tensor([tokens])
    output = model(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False)
    return output.logits[0, -1].log_softmax(0)


def assert_exact_scores(model):
    """Check a padded beam search, and the scoring of its texts, with one call for each token."""
    batch = steer_model(model).generate(Contains("be"), PROMPTS, 2, 6, num_beams=3)
    for prompt, results in zip(PROMPTS, batch, strict=True):
        context = TOKENIZER.encode(prompt)
        texts = [result.token_ids for result in results]
        expected = [
            sum(compute_log_probs(model, context + text[:i])[t].item() for i, t in enumerate(text))
            for text in texts
        ]
        assert len(results) == 2
        assert [result.log_prob for result in results] == pytest.approx(expected, abs=1e-3)
        actual = LanguageModel(model, TOKENIZER).compute_log_probs(context, texts)
        assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_scores_match_the_forward_pass(model_type):
    assert_exact_scores(create_model(model_type, **ARCHITECTURES[model_type]))


@pytest.mark.parametrize("method", ["prefix", "prompt", "lora", "alora"])
def test_scores_match_the_forward_pass_of_a_peft_model(method):
    assert_exact_scores(create_peft_model(method))


@torch.no_grad()
@pytest.mark.parametrize("name", ["phi3", "bart", "prefix", "prompt"])
def test_greedy_tokens_match_generate(name):
    is_peft = name not in ARCHITECTURES
    model = create_peft_model(name) if is_peft else create_model(name, **ARCHITECTURES[name])
    prompts = [TOKENIZER.encode(prompt) for prompt in PROMPTS]
    session = ModelSession(model, prompts, 8)
    steps = []
    for _ in range(8):
        steps.append(session.logits[:, : TOKENIZER.eos_token_id].argmax(1))
        session.advance(steps[-1])
    for prompt, actual in zip(prompts, torch.stack(steps, 1).tolist(), strict=True):
        inputs = torch.tensor([prompt])
        options = {"min_new_tokens": 8, "max_new_tokens": 8, "forced_eos_token_id": None}
        output = model.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), **options)
        assert actual == output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_a_standard_decoder_takes_one_cached_call_per_step(model_type):
    model = create_model(model_type)
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    ModelSession(model, [[1], [2, 3, 4]], 2).advance(
        torch.tensor([5, 6, 7]), torch.tensor([1, 0, 0])
    )
    assert shapes == [(2, 3), (3, 1)]


def test_an_architecture_that_predicts_a_placeholder_is_rejected_by_name():
    lm = steer_model(create_model("xlnet", max_position_embeddings=None, d_head=8))
    with pytest.raises(gelato.UnsupportedModel, match="XLNetLMHeadModel is not supported"):
        lm.generate(Contains("be"), "a")


@pytest.mark.parametrize(
    ("model_factory", "expected"),
    [
        (lambda: create_model("mpt", max_position_embeddings=None, max_seq_len=12), 12),
        (lambda: create_model("roberta", **ARCHITECTURES["roberta"]), POSITION_COUNT - 10),
        (lambda: create_peft_model("prompt"), POSITION_COUNT - 3),
    ],
)
def test_the_whole_context_is_usable_and_no_more(model_factory, expected):
    model = model_factory()
    assert LanguageModel(model, TOKENIZER).context_length == expected
    lm = steer_model(model)
    prompt = "a" * (expected - 2)
    assert lm.generate(Contains("be"), prompt, max_new_tokens=3)[0].text == " be"
    with pytest.raises(gelato.ContextOverflow, match=f"context of {expected}"):
        lm.generate(Contains("be"), prompt, max_new_tokens=4)


def test_weights_offloaded_to_disk(tmp_path):
    model = create_model("llama")
    model.save_pretrained(tmp_path)
    offloaded = AutoModelForCausalLM.from_pretrained(
        tmp_path,
        device_map={"model": "disk", "lm_head": "cpu"},
        offload_folder=tmp_path / "offload",
    )
    language_model = LanguageModel(offloaded, TOKENIZER)
    assert (offloaded.device.type, language_model.device.type) == ("meta", "cpu")
    expected = compute_log_probs(model, [1, 2])
    assert language_model.compute_log_probs([1, 2], [[3]]) == pytest.approx(
        [expected[3].item()], abs=1e-5
    )
    session = ModelSession(offloaded, [[1]], 2)
    session.advance(torch.tensor([2], device=session.device))
    torch.testing.assert_close(session.logits[0].log_softmax(0), expected)


def test_training_mode_is_suspended_until_the_last_thread_finishes():
    model = make_tiny_model(TOKENIZER)
    expected = compute_log_probs(model, [1, 2, 3])
    model.train()
    model.transformer.h[0].eval()
    flags = [module.training for module in model.modules()]
    entered = threading.Event()
    resumed = threading.Event()

    def pause_first_call(*_):
        if not entered.is_set():
            entered.set()
            assert resumed.wait(30)

    model.register_forward_pre_hook(pause_first_call)
    random_state = torch.get_rng_state()
    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(ModelSession, model, [[1, 2, 3]], 1)
        assert entered.wait(30)
        concurrent_session = ModelSession(model, [[1, 2, 3]], 1)
        resumed.set()
    for session in concurrent_session, paused.result():
        torch.testing.assert_close(session.logits[0].log_softmax(0), expected)
    assert [module.training for module in model.modules()] == flags
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("model_type", "is_tied"), [("llama", 0), ("llama", 1), ("phi", 0)])
def test_a_half_precision_model_saves_all_its_weights(tmp_path, model_type, is_tied):
    model = create_model(model_type, tie_word_embeddings=bool(is_tied))
    for part in model, TOKENIZER:
        part.save_pretrained(tmp_path / "float32")
    loaded = LanguageModel.load(tmp_path / "float32", "cpu", "bfloat16")
    loaded.model.save_pretrained(tmp_path / "bfloat16")
    actual = AutoModelForCausalLM.from_pretrained(tmp_path / "bfloat16").state_dict()
    torch.testing.assert_close(actual, model.bfloat16().state_dict(), rtol=0, atol=0)
